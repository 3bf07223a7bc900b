// Gradients that travel in 16 bits.
#pragma once

#include "backend/ops/request.h"

namespace adasum {

// Whether the `wire` type lacks the range of `type`, so that layers must be scaled for it.
inline bool needsScales(at::ScalarType type, at::ScalarType wire) {
  return type != at::kFloat || wire != at::kBFloat16;
}

// A power of two for each layer, as large as is safe in float16, and the same on all ranks: Adasum
// lets no other factor through. `bounds` is room for a float64 for each.
at::Tensor agreeOnScales(const Tensors& layers, const at::Tensor& bounds,
                         const Request::Reduce& reduce);

}  // namespace adasum
