#include "backend/tensors/nonzero.h"

namespace adasum {
namespace {

constexpr size_t kMostBytes = 1024;

bool startsNonzero(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || !tensor.has_storage() || tensor._is_zerotensor() ||
      tensor.unsafeGetTensorImpl()->is_python_dispatch() ||
      !tensor.is_non_overlapping_and_dense()) {
    return false;
  }
  const auto* bytes = static_cast<const uint8_t*>(tensor.const_data_ptr());
  const size_t width = c10::elementSize(c10::toRealValueType(tensor.scalar_type()));
  for (size_t i = 0; i < std::min(kMostBytes, tensor.nbytes()); ++i) {
    const bool hasSign = (i + 1) % width == 0;  // and -0 is zero
    if ((bytes[i] & (hasSign ? 0x7f : 0xff)) != 0) {
      return true;
    }
  }
  return false;
}

}  // namespace

std::vector<bool> startsNonzero(const std::vector<at::Tensor>& tensors) {
  std::vector<bool> found(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    found[i] = startsNonzero(tensors[i]);
  }
  return found;
}

}  // namespace adasum
