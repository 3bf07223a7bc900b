#include "backend/tensors/nonzero.h"

#include <ATen/ATen.h>

namespace adasum {
namespace {

constexpr int64_t kSample = 256;

// A sample nearly always answers, which saves a pass over memory.
bool sampleIsNonzero(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor._is_zerotensor() ||
      tensor.unsafeGetTensorImpl()->is_python_dispatch() ||
      !tensor.is_non_overlapping_and_dense()) {
    return false;
  }
  const auto* bytes = static_cast<const uint8_t*>(tensor.const_data_ptr());
  const size_t width = c10::elementSize(c10::toRealValueType(tensor.scalar_type()));
  const size_t step = (tensor.numel() / kSample | 1) * width;  // an odd one reaches every column
  for (size_t at = 0; at < tensor.nbytes(); at += step) {
    if ((bytes[at + width - 1] & 0x7f) != 0) {  // its highest byte, without the sign
      return true;
    }
  }
  return false;
}

bool isNonzero(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || sampleIsNonzero(tensor)) {
    return tensor.numel() > 0;
  }
  const auto [least, most] =
      at::aminmax(tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor);
  return least.is_nonzero() || most.is_nonzero();
}

}  // namespace

std::vector<bool> areNonzero(const std::vector<at::Tensor>& tensors) {
  std::vector<bool> found(tensors.size());
  std::transform(tensors.begin(), tensors.end(), found.begin(), isNonzero);
  return found;
}

}  // namespace adasum
