#pragma once

#include "backend/compat.h"

namespace adasum {

// Throws if two elements of these dense tensors share memory: reduced in place, they would be
// reduced twice. Views that merely interleave, such as the columns of a matrix, are fine.
void checkNoOverlap(const Tensors& tensors);

}  // namespace adasum
