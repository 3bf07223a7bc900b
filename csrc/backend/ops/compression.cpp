#include "backend/ops/compression.h"

#include <cfloat>

namespace adasum {

// No element of a sum, mean or Adasum exceeds the sum of the inputs' norms, whereas Adasum can
// exceed their largest elements.
at::Tensor agreeOnScales(const Tensors& layers, const at::Tensor& bounds,
                         const Request::Reduce& reduce) {
  constexpr int kTopExponent = 15;  // of the largest power of two in float16
  Tensors norms;
  for (const at::Tensor& layer : layers) {
    norms.push_back(at::linalg_vector_norm(layer, 2, std::nullopt, /*keepdim=*/false, at::kDouble));
  }
  bounds.copy_(at::stack(norms));
  Payload payload(DType::F64);
  payload.addLayer(static_cast<std::byte*>(bounds.data_ptr()), bounds.numel());
  reduce(payload, {Op::Sum});
  const at::ScalarType type = layers[0].scalar_type();
  const at::Tensor exponents = kTopExponent - std::get<1>(bounds.nan_to_num(0, 0).frexp());
  return exponents.to(type).exp2().clamp_max(1 / (type == at::kDouble ? DBL_MIN : FLT_MIN));
}

}  // namespace adasum
