#pragma once

#include <ATen/core/Tensor.h>

namespace adasum {

// For each tensor, true if its first bytes in host memory show that it is not all zeros.
std::vector<bool> startsNonzero(const std::vector<at::Tensor>& tensors);

}  // namespace adasum
