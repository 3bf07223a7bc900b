// A chunk is the 16 bytes that a thread loads at once. Chunks start at multiples of their length in
// a segment's numbering, not at aligned addresses, so which thread adds an element, and therefore
// every bit of the result, is the same wherever the tensors happen to lie.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "kernels/types.h"

namespace adasum {

template <class T>
struct alignas(16) Chunk {
  static constexpr int kLength = 16 / sizeof(T);
  T values[kLength];
};

// One input's part of a tile: `data` holds element range.begin.
template <class T>
struct Run {
  T* data;
  Range range;

  // Whether the chunk at `at` lies wholly inside, at an address that allows one wide access.
  __device__ __forceinline__ bool wide(int64_t at) const {
    return at >= range.begin && at + Chunk<T>::kLength <= range.end &&
           reinterpret_cast<uintptr_t>(data + (at - range.begin)) % 16 == 0;
  }

  // Elements outside the range read as zero.
  __device__ __forceinline__ Chunk<T> load(int64_t at) const {
    Chunk<T> chunk;
    if (wide(at)) {
      const uint4 bits = *reinterpret_cast<const uint4*>(data + (at - range.begin));
      memcpy(&chunk, &bits, sizeof(bits));
      return chunk;
    }
#pragma unroll
    for (int e = 0; e < Chunk<T>::kLength; ++e) {
      chunk.values[e] =
          at + e >= range.begin && at + e < range.end ? data[at + e - range.begin] : T{};
    }
    return chunk;
  }

  __device__ __forceinline__ void store(int64_t at, const Chunk<T>& chunk) const {
    if (wide(at)) {
      uint4 bits;
      memcpy(&bits, &chunk, sizeof(bits));
      *reinterpret_cast<uint4*>(data + (at - range.begin)) = bits;
      return;
    }
#pragma unroll
    for (int e = 0; e < Chunk<T>::kLength; ++e) {
      if (at + e >= range.begin && at + e < range.end) {
        data[at + e - range.begin] = chunk.values[e];
      }
    }
  }
};

__device__ __forceinline__ double widen(double x) {
  return x;
}
__device__ __forceinline__ double widen(float x) {
  return x;
}
__device__ __forceinline__ double widen(Half x) {
  return __half2float(__ushort_as_half(x.bits));
}
__device__ __forceinline__ double widen(BFloat16 x) {
  return __uint_as_float(static_cast<uint32_t>(x.bits) << 16);
}

// Half types round through float32, as on the CPU.
__device__ __forceinline__ void narrow(double x, double& to) {
  to = x;
}
__device__ __forceinline__ void narrow(double x, float& to) {
  to = static_cast<float>(x);
}
__device__ __forceinline__ void narrow(double x, Half& to) {
  to.bits = __half_as_ushort(__float2half_rn(static_cast<float>(x)));
}
__device__ __forceinline__ void narrow(double x, BFloat16& to) {
  const auto value = static_cast<float>(x);
  const uint32_t bits = __float_as_uint(value);
  to.bits = std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace adasum
