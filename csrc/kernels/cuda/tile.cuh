// Kernels that pass over the payload take one block for each tile (see tiling.h), whatever the
// number of layers.
#pragma once

#include "kernels/cuda/block.cuh"
#include "kernels/cuda/chunk.cuh"
#include "kernels/tiling.h"

namespace adasum {

struct TiledOperands {
  Tiling tiling;
  const std::byte* others[kMaxInputs];
  int count;
  int own;
};

struct KernelWeights {
  double values[kMaxInputs];
};

// This block's part of the inputs.
template <class T>
struct BlockTile {
  __device__ __forceinline__ explicit BlockTile(const TiledOperands& operands)
      : operands(operands), tile(operands.tiling.locate(blockIdx.x)) {
    const Segment segment = operands.tiling.table[tile.segment].segment;
    own = reinterpret_cast<T*>(segment.own) + (tile.range.begin - segment.range.begin);
  }

  // Calls `body` with each of this thread's windows, and what the first `count` inputs have there.
  template <int kMost, class Body>
  __device__ __forceinline__ void forEachChunk(int count, Body body) const {
    constexpr int kLength = Chunk<T>::kLength;
    const int length = static_cast<int>(tile.range.size());
    for (int offset = threadIdx.x * kLength - static_cast<int>(tile.range.begin % kLength);
         offset < length; offset += kThreads * kLength) {
      const Window window{offset, length};
      // All loads are issued before the first is used.
      Chunk<T> chunks[kMost];
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        if (i < count) {
          chunks[i] = window.load(input(i));
        }
      }
      body(window, chunks);
    }
  }

  __device__ __forceinline__ const T* input(int i) const {
    return i == operands.own ? own
                             : reinterpret_cast<const T*>(operands.others[i]) + tile.range.begin;
  }

  const TiledOperands& operands;
  Tile tile;
  T* own;
};

}  // namespace adasum
