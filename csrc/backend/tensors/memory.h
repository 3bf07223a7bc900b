#pragma once

#include <span>

#include "backend/compat.h"

namespace adasum {

// Throws unless each element of a dense tensor lies in memory of its own, so that its address may
// be used. `index` is for the message.
void checkHasMemory(const at::Tensor& tensor, size_t index);
void checkHaveMemory(c10::ArrayRef<at::Tensor> tensors);

inline bool isDense(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized();
}

// A view such as z.conj().imag, whose memory does not hold its values.
inline bool isLazy(const at::Tensor& tensor) {
  return tensor.is_neg() || tensor.is_conj();
}

// From the first element of a dense tensor, which must have one, to the end of the last.
size_t bytesSpannedBy(const at::Tensor& tensor);

// Of a dense and contiguous tensor.
inline std::span<std::byte> bytesOf(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace adasum
