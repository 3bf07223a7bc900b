#include "backend/standard/staging.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include "transport/streams.h"
#include "transport/tensors.h"

namespace adasum {

at::Tensor Staging::of(const at::Tensor& tensor, Use use, std::optional<at::ScalarType> copiedAs) {
  at::Tensor staged = tensor;
  const bool onDevice = !tensor.is_cpu();
  if (copiedAs || (onDevice && !onDevice_) ||
      (tensor.layout() == at::kStrided &&
       (!tensor.is_contiguous() || tensor.is_neg() || tensor.is_conj()))) {
    const at::NoGradGuard noGrad;
    if (tensor.is_sparse()) {
      staged = tensor.cpu();
    } else {
      if ((use & kWrite) != 0) {
        at::assert_no_internal_overlap(tensor);
      }
      const auto place = onDevice_ ? tensor.options() : hostOptionsFor(tensor.device());
      staged = at::empty(tensor.sizes(), place.dtype(copiedAs.value_or(tensor.scalar_type())));
      if ((use & kRead) != 0) {
        staged.copy_(tensor);
      }
    }
    (use & kWrite) != 0 ? copiedOutputs_.push_back({tensor, staged})
                        : copiedInputs_.push_back(staged);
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
  }
  return staged;
}

void Staging::writeBack() const {
  if (copiedOutputs_.empty() && steps_.empty()) {
    return;
  }
  // Lets any thread write to Parameters and inference tensors, whatever mode the caller was in.
  const c10::InferenceMode inference;
  // At normal priority, since a side stream may be waiting for a peer.
  c10::OptionalStreamGuard guard;
  if (!device_.is_cpu()) {
    guard.reset_stream(pooledStream(device_, /*urgent=*/false));
  }
  for (const auto& [output, copy] : copiedOutputs_) {
    output.copy_(copy);
  }
  for (const auto& step : steps_) {
    step();
  }
  if (const auto stream = guard.current_stream()) {
    stream->synchronize();
  }
}

}  // namespace adasum
