// Tensors in the shared heap, which the host's other ranks read without a copy. Small ones, and any
// that the heap has no room for, get ordinary memory.
#pragma once

#include "backend/compat.h"

namespace adasum {

at::Tensor emptyInSharedHeap(int64_t size, at::ScalarType type);

// Moves a CPU tensor's storage, with all its views. No other thread may be using these.
void moveToSharedHeap(const at::Tensor& tensor);

}  // namespace adasum
