// Memory that we own, as torch's calls want it.
#pragma once

#include <ATen/ATen.h>

namespace adasum {

inline at::Tensor tensorAt(std::byte* data, c10::IntArrayRef sizes,
                           const at::TensorOptions& options) {
  return at::for_blob(data, sizes).options(options).target_device(options.device()).make_tensor();
}

inline at::Tensor bytesAt(std::byte* data, int64_t bytes, c10::Device device) {
  return tensorAt(data, bytes, at::device(device).dtype(at::kByte));
}

// Pinned, if `device` can make use of that.
inline at::TensorOptions hostOptionsFor(c10::Device device) {
  return at::device(at::kCPU).pinned_memory(device.is_cuda());
}

}  // namespace adasum
