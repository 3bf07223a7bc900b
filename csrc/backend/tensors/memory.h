#pragma once

#include "backend/compat.h"

namespace adasum {

// Throws unless each element of a dense tensor lies in memory of its own, so that its address may
// be used. `index` is for the message.
void checkHasMemory(const at::Tensor& tensor, size_t index);
void checkHaveMemory(const Tensors& tensors);

}  // namespace adasum
