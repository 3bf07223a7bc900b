// The second pass: a weighted sum of the inputs, or another fold.
#pragma once

#include "kernels/cuda/tile.cuh"
#include "kernels/fold.h"

namespace adasum {

// Element `e` of the first `count` chunks, each times its weight, folded as `Value`.
template <class Value, class T, int kMost, class Weight>
__device__ __forceinline__ Value foldElement(Op op, const Chunk<T> (&chunks)[kMost], int count,
                                             int e, Weight weightOf) {
  Value total = 0;
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (i >= count) {
      continue;
    }
    if constexpr (std::is_integral_v<T>) {
      const T x = scaleIntegral(chunks[i][e], weightOf(i));
      total = i == 0 ? x : foldIntegral(op, total, x);
    } else {
      const Value x = widen(chunks[i][e]);
      total = i == 0          ? x * weightOf(i)
              : op == Op::Sum ? std::fma(x, weightOf(i), total)
                              : foldFloating<Value>(op, total, x * weightOf(i));
    }
  }
  return total;
}

// kMost bounds the number of inputs, and with it the registers; kSum says that `op` is Sum. Left to
// itself, the compiler would spill registers to fit more than two blocks on a multiprocessor.
template <class T, int kMost, bool kSum>
__global__ void __launch_bounds__(kThreads, 2)
    combineTiles(TiledOperands operands, Op anyOp, KernelWeights weights,
                 const double* segmentWeights, double scale) {
  const BlockTile<T> tile(operands);
  const Op op = kSum ? Op::Sum : anyOp;
  const int count = operands.count;
  double w[kMost];
  float narrowW[kMost];
  bool inFloat32 = kSum && kIs16BitFloat<T> && suitsFloat32(scale);
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    w[i] = segmentWeights != nullptr && i < count ? segmentWeights[tile.tile.segment * count + i]
                                                  : weights.values[i];
    narrowW[i] = static_cast<float>(w[i]);
    inFloat32 = inFloat32 && (i >= count || suitsFloat32(w[i]));
  }
  const auto narrowScale = static_cast<float>(scale);

  tile.template forEachChunk<kMost>(count, [&](Window window, const Chunk<T>(&chunks)[kMost]) {
    Chunk<T> result;
    if constexpr (kSum && kIs16BitFloat<T>) {
      bool finite = inFloat32;  // or else it may only have overflowed on the way
#pragma unroll
      for (int e = 0; e < Chunk<T>::kLength; ++e) {
        const auto sum =
            foldElement<float>(op, chunks, count, e, [&](int i) { return narrowW[i]; });
        finite = finite && std::isfinite(sum);
        result.set(e, narrow<T>(sum * narrowScale));
      }
      if (finite) {
        window.store(tile.own, result);
        return;
      }
      result = {};
    }
#pragma unroll
    for (int e = 0; e < Chunk<T>::kLength; ++e) {
      const auto weightOf = [&](int i) { return w[i]; };
      if constexpr (std::is_integral_v<T>) {
        result.set(e, scaleIntegral(foldElement<T>(op, chunks, count, e, weightOf), scale));
      } else {
        double value = foldElement<double>(op, chunks, count, e, weightOf) * scale;
        if (kSum && std::is_same_v<T, double> && !std::isfinite(value)) {
          const auto shrunk = [&](int i) { return w[i] * kShrink; };
          value = foldElement<double>(op, chunks, count, e, shrunk) * scale / kShrink;
        }
        result.set(e, narrow<T>(value));
      }
    }
    window.store(tile.own, result);
  });
}

}  // namespace adasum
