#include "backend/standard/staging.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include "transport/streams.h"
#include "transport/tensors.h"

namespace adasum {

at::Tensor Staging::of(const at::Tensor& tensor, Use use) {
  at::Tensor staged = tensor;
  const bool onDevice = !tensor.is_cpu();
  if ((onDevice && !onDevice_) ||
      (tensor.layout() == at::kStrided &&
       (!tensor.is_contiguous() || tensor.is_neg() || tensor.is_conj()))) {
    const at::NoGradGuard noGrad;
    if (tensor.is_sparse()) {
      staged = tensor.cpu();
    } else {
      if ((use & kWrite) != 0) {
        at::assert_no_internal_overlap(tensor);
      }
      staged = at::empty(
          tensor.sizes(),
          onDevice_ ? tensor.options() : hostOptionsFor(tensor.device()).dtype(tensor.dtype()));
      if ((use & kRead) != 0) {
        staged.copy_(tensor);
      }
    }
  }
  if (onDevice) {
    device_ = tensor.device();
    currentStream(device_).synchronize();  // or earlier kernels could still use an output
  }
  if ((use & kRead) != 0) {
    inputs_.push_back(tensor);
  }
  if ((use & kWrite) != 0) {
    outputs_.push_back(tensor);
    written_.push_back(staged);
  }
  return staged;
}

Tensors Staging::of(const Tensors& tensors, Use use) {
  Tensors staged(tensors.size());
  std::ranges::transform(tensors, staged.begin(), [&](const auto& each) { return of(each, use); });
  return staged;
}

TensorLists Staging::of(const TensorLists& lists, Use use) {
  TensorLists staged(lists.size());
  std::ranges::transform(lists, staged.begin(), [&](const auto& each) { return of(each, use); });
  return staged;
}

void Staging::writeBack() const {
  // Lets any thread write to Parameters and inference tensors, whatever mode the caller was in.
  const c10::InferenceMode inference;
  for (const auto& step : steps_) {
    step();
  }
  // At normal priority, since a side stream may be waiting for a peer.
  c10::OptionalStreamGuard guard;
  if (!device_.is_cpu()) {
    guard.reset_stream(pooledStream(device_, /*urgent=*/false));
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (!outputs_[i].is_same(written_[i])) {
      outputs_[i].copy_(written_[i]);
    }
  }
  if (const auto stream = guard.current_stream()) {
    stream->synchronize();
  }
}

at::Tensor movable(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  if (tensor.layout() != at::kStrided) {
    return tensor;
  }
  if (tensor.is_complex()) {
    return at::view_as_real(tensor);
  }
  if (at::isFloat8Type(type)) {
    return tensor.view(at::kByte);
  }
  // Moving bits through another type of the same size changes none of them.
  return type == at::kShort || type == at::kUInt16 ? tensor.view(at::kHalf)
         : type == at::kUInt32                     ? tensor.view(at::kInt)
         : type == at::kUInt64                     ? tensor.view(at::kLong)
                                                   : tensor;
}

Tensors movable(Tensors tensors) {
  for (at::Tensor& tensor : tensors) {
    tensor = movable(tensor);
  }
  return tensors;
}

TensorLists movable(TensorLists lists) {
  for (Tensors& list : lists) {
    list = movable(std::move(list));
  }
  return lists;
}

}  // namespace adasum
