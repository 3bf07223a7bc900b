#pragma once

#include <ATen/core/Tensor.h>

namespace adasum {

// For each strided CPU tensor of a floating or complex type, whether it has anything but zeros.
std::vector<bool> areNonzero(const std::vector<at::Tensor>& tensors);

}  // namespace adasum
