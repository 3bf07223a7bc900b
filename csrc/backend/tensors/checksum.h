#pragma once

#include "backend/compat.h"

namespace adasum {

// Of each CPU tensor's elements, in their logical order. If there are `copies`, which have the same
// shapes and dtypes, the same pass fills them.
std::vector<uint32_t> checksums(const Tensors& tensors, const Tensors& copies);

}  // namespace adasum
