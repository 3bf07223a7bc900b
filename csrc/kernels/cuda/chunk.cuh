// A chunk is the 16 bytes that a thread loads at once. Chunks start at multiples of their length in
// a segment's numbering, not at aligned addresses, so which thread adds an element, and therefore
// every bit of the result, is the same wherever the tensors happen to lie.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

#include "kernels/types.h"

namespace adasum {

// It holds words, so that narrow elements take no register each.
template <class T>
struct Chunk {
  static constexpr int kLength = 16 / sizeof(T);
  uint32_t words[4] = {};

  __device__ __forceinline__ T operator[](int e) const {
    T value;
    if constexpr (sizeof(T) < 4) {
      const uint32_t bits = words[wordOf(e)] >> shiftOf(e);
      memcpy(&value, &bits, sizeof(T));
    } else {
      memcpy(&value, &words[wordOf(e)], sizeof(T));
    }
    return value;
  }

  // Once for each element.
  __device__ __forceinline__ void set(int e, T value) {
    if constexpr (sizeof(T) < 4) {
      uint32_t bits = 0;
      memcpy(&bits, &value, sizeof(T));
      words[wordOf(e)] |= bits << shiftOf(e);
    } else {
      memcpy(&words[wordOf(e)], &value, sizeof(T));
    }
  }

  static __device__ __forceinline__ int wordOf(int e) { return e * int{sizeof(T)} / 4; }
  static __device__ __forceinline__ int shiftOf(int e) { return e * int{sizeof(T)} % 4 * 8; }
};

// The part of a chunk that lies inside a tile. Wide accesses are spelled as intrinsics, or the
// compiler would split them, to share code with the narrow ones.
struct Window {
  int offset;  // of the chunk from the tile's first element, and so negative for a cut first one
  int length;  // of the tile

  __device__ __forceinline__ bool has(int e) const {
    return offset + e >= 0 && offset + e < length;
  }

  // Whether one wide access will do. `tile` is an input's first element in the tile.
  template <class T>
  __device__ __forceinline__ bool wide(const T* tile) const {
    return has(0) && has(Chunk<T>::kLength - 1) &&
           reinterpret_cast<uintptr_t>(tile + offset) % 16 == 0;
  }

  // Elements outside the tile read as zero.
  template <class T>
  __device__ __forceinline__ Chunk<T> load(const T* tile) const {
    if (wide(tile)) {
      const uint4 bits = __ldca(reinterpret_cast<const uint4*>(tile + offset));
      return {{bits.x, bits.y, bits.z, bits.w}};
    }
    Chunk<T> chunk;
#pragma unroll
    for (int e = 0; e < Chunk<T>::kLength; ++e) {
      chunk.set(e, has(e) ? tile[offset + e] : T{});
    }
    return chunk;
  }

  template <class T>
  __device__ __forceinline__ void store(T* tile, const Chunk<T>& chunk) const {
    if (wide(tile)) {
      __stwb(reinterpret_cast<uint4*>(tile + offset),
             uint4{chunk.words[0], chunk.words[1], chunk.words[2], chunk.words[3]});
      return;
    }
#pragma unroll
    for (int e = 0; e < Chunk<T>::kLength; ++e) {
      if (has(e)) {
        tile[offset + e] = chunk[e];
      }
    }
  }
};

template <class T>
inline constexpr bool kIs16BitFloat = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

// To the narrowest type that the GPU computes in.
__device__ __forceinline__ double widen(double x) {
  return x;
}
__device__ __forceinline__ float widen(float x) {
  return x;
}
__device__ __forceinline__ float widen(Half x) {
  return __half2float(__ushort_as_half(x.bits));
}
__device__ __forceinline__ float widen(BFloat16 x) {
  return __uint_as_float(static_cast<uint32_t>(x.bits) << 16);
}

// Half types round through float32, as on the CPU.
template <class T, class Wide>
__device__ __forceinline__ T narrow(Wide x) {
  if constexpr (std::is_same_v<T, Half>) {
    return {__half_as_ushort(__float2half_rn(static_cast<float>(x)))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto value = static_cast<float>(x);
    const uint32_t bits = __float_as_uint(value);
    return {static_cast<uint16_t>(std::isnan(value) ? 0x7fc0
                                                    : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else {
    return static_cast<T>(x);
  }
}

}  // namespace adasum
