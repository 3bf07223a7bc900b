#pragma once

#include "kernels/cuda/tile.cuh"

namespace adasum {

template <class Word>
__device__ __forceinline__ void copyWords(std::byte* to, const std::byte* from, int64_t bytes) {
  const int64_t words = bytes / int64_t{sizeof(Word)};
  for (int64_t i = threadIdx.x; i < words; i += kThreads) {
    __stwb(reinterpret_cast<Word*>(to) + i, __ldca(reinterpret_cast<const Word*>(from) + i));
  }
  if (const int64_t rest = words * int64_t{sizeof(Word)} + threadIdx.x; rest < bytes) {
    to[rest] = from[rest];
  }
}

// The segments are the destinations, counted in bytes from 0.
static __global__ void copyTiles(Tiling tiling, const std::byte* const* sources) {
  const Tile tile = tiling.locate(blockIdx.x);
  std::byte* to = tiling.table[tile.segment].segment.own + tile.range.begin;
  const std::byte* from = sources[tile.segment] + tile.range.begin;
  const uintptr_t addresses = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from);
  if (addresses % 16 == 0) {
    copyWords<uint4>(to, from, tile.range.size());
  } else if (addresses % 4 == 0) {
    copyWords<uint32_t>(to, from, tile.range.size());
  } else {
    copyWords<uint8_t>(to, from, tile.range.size());
  }
}

}  // namespace adasum
