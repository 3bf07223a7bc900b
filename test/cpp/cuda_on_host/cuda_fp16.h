// Stands in for CUDA's header; see cuda_runtime.h.
#pragma once

#include "support/numbers.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
inline uint16_t __ushort_as_half(uint16_t bits) {
  return bits;
}
inline uint16_t __half_as_ushort(uint16_t bits) {
  return bits;
}
inline float __half2float(uint16_t bits) {
  return static_cast<float>(adasum::test::kHalf.decode(bits));
}
inline uint16_t __float2half_rn(float value) {
  return adasum::test::kHalf.encode(value);
}
// NOLINTEND(bugprone-reserved-identifier)
