// Kernels that pass over the payload take one block for each tile (see tiling.h), whatever the
// number of layers.
#pragma once

#include <type_traits>

#include "kernels/cuda/block.cuh"
#include "kernels/cuda/chunk.cuh"
#include "kernels/fold.h"
#include "kernels/rule.h"
#include "kernels/tiling.h"

namespace adasum {

struct TiledOperands {
  Tiling tiling;
  const std::byte* others[kMaxInputs];
  int count;
  int own;

  template <class T>
  __device__ __forceinline__ Run<T> ownRun(const Tile& tile) const {
    const Segment segment = tiling.table[tile.segment].segment;
    return {reinterpret_cast<T*>(segment.own) + (tile.range.begin - segment.range.begin),
            tile.range};
  }

  template <class T>
  __device__ __forceinline__ Run<T> run(int input, const Run<T>& ownRun) const {
    auto* other = reinterpret_cast<T*>(const_cast<std::byte*>(others[input]));
    return {input == own ? ownRun.data : other + ownRun.range.begin, ownRun.range};
  }
};

struct KernelWeights {
  double values[kMaxInputs];
};

// Calls `body` with the first element of each of this thread's chunks.
template <class T, class Body>
__device__ __forceinline__ void forEachChunk(Range range, Body body) {
  constexpr int64_t kLength = Chunk<T>::kLength;
  for (int64_t at = (range.begin / kLength + threadIdx.x) * kLength; at < range.end;
       at += kThreads * kLength) {
    body(at);
  }
}

// The products of the inputs after `prepare`, summed over the block into `record`.
template <class T, int N, class Prepare>
__device__ __forceinline__ void sumProducts(const TiledOperands& operands, const Run<T>& own,
                                            double* record, Prepare prepare) {
  double sums[gramProducts(N)] = {};
  forEachChunk<T>(own.range, [&](int64_t at) {
    Chunk<T> chunks[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      chunks[i] = operands.run(i, own).load(at);
    }
#pragma unroll
    for (int e = 0; e < Chunk<T>::kLength; ++e) {
      double x[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        x[i] = prepare(widen(chunks[i].values[e]));
#pragma unroll
        for (int j = 0; j <= i; ++j) {
          sums[gramIndex(i, j)] = fma(x[i], x[j], sums[gramIndex(i, j)]);
        }
      }
    }
  });
  sumBlock(sums, record);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) gramOfTiles(TiledOperands operands, double* records) {
  __shared__ double record[gramProducts(N)];
  const Run<T> own = operands.ownRun<T>(operands.tiling.locate(blockIdx.x));
  sumProducts<T, N>(operands, own, record, [](double x) { return x; });

  int shift = 0;
  if constexpr (std::is_same_v<T, double>) {
    if (gramOutOfRange(record, N)) {
      double largest = 0;
      forEachChunk<T>(own.range, [&](int64_t at) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const Chunk<T> chunk = operands.run(i, own).load(at);
          largest = fmax(largest, fmax(fabs(chunk.values[0]), fabs(chunk.values[1])));
        }
      });
      shift = gramShift(maxBlock(largest));
      sumProducts<T, N>(operands, own, record, [shift](double x) { return ldexp(x, -shift); });
    }
  }
  if (threadIdx.x < gramSize(N)) {
    records[int64_t{blockIdx.x} * gramSize(N) + threadIdx.x] =
        threadIdx.x < gramProducts(N) ? record[threadIdx.x] : 2.0 * shift;
  }
}

// One block for each segment.
template <int N>
__global__ void __launch_bounds__(kThreads)
    gramOfSegments(Tiling tiling, const double* tileRecords, double* records) {
  constexpr int kProducts = gramProducts(N);
  constexpr double kNoExponent = -1e4;
  __shared__ double record[kProducts];
  const Range tiles = tiling.tilesOf(blockIdx.x);

  double exponent = kNoExponent;
  for (int64_t tile = tiles.begin + threadIdx.x; tile < tiles.end; tile += kThreads) {
    const double* part = tileRecords + tile * gramSize(N);
    exponent = gramTrace(part, N) != 0 ? fmax(exponent, part[kProducts]) : exponent;
  }
  exponent = maxBlock(exponent);
  exponent = exponent == kNoExponent ? 0 : exponent;

  double sums[kProducts] = {};
  for (int64_t tile = tiles.begin + threadIdx.x; tile < tiles.end; tile += kThreads) {
    const double* part = tileRecords + tile * gramSize(N);
    const int rise = static_cast<int>(part[kProducts] - exponent);
#pragma unroll
    for (int p = 0; p < kProducts; ++p) {
      sums[p] += rise == 0 ? part[p] : ldexp(part[p], rise);
    }
  }
  sumBlock(sums, record);
  if (threadIdx.x < gramSize(N)) {
    records[int64_t{blockIdx.x} * gramSize(N) + threadIdx.x] =
        threadIdx.x < kProducts ? record[threadIdx.x] : exponent;
  }
}

// This and the next: one thread for each segment.
static __global__ void sumGramTables(const double* tables, int count, GramTable result) {
  const int64_t segment = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int size = gramSize(result.inputs);
  if (segment < result.segments) {
    double total[gramSize(kMaxInputs)];
    sumGrams(tables + segment * size, count, result.segments * size, result.inputs, total);
    for (int i = 0; i < size; ++i) {
      result.records[segment * size + i] = total[i];
    }
  }
}

static __global__ void findCoefficients(GramTable table, Op op, KernelWeights weights, double* rows,
                                        NormSums sums) {
  const int64_t segment = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (segment < table.segments) {
    solveSegment(table, segment, op, weights.values, sums);
    for (int i = 0; i < table.inputs; ++i) {
      rows[segment * table.inputs + i] = weights.values[i];
    }
  }
}

// How elements of type T are scaled and folded: floating types in float64, integers as they are.
template <class T>
struct Arithmetic {
  static constexpr bool kIntegral = std::is_integral_v<T>;
  using Value = std::conditional_t<kIntegral, T, double>;

  static __device__ __forceinline__ Value step(Op op, bool first, Value total, T x, double weight) {
    if constexpr (kIntegral) {
      return first ? scaleIntegral(x, weight) : foldIntegral(op, total, scaleIntegral(x, weight));
    } else {
      return first ? widen(x) * weight : foldFloating(op, total, widen(x) * weight);
    }
  }

  static __device__ __forceinline__ void finish(Value total, double scale, T& to) {
    if constexpr (kIntegral) {
      to = scaleIntegral(total, scale);
    } else {
      narrow(total * scale, to);
    }
  }
};

// kMost bounds the number of inputs, and with it the registers; kSum says that `op` is Sum.
template <class T, int kMost, bool kSum>
__global__ void __launch_bounds__(kThreads)
    combineTiles(TiledOperands operands, Op op, KernelWeights weights, const double* segmentWeights,
                 double scale) {
  const Tile tile = operands.tiling.locate(blockIdx.x);
  const Run<T> own = operands.ownRun<T>(tile);
  double w[kMost];
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    w[i] = segmentWeights != nullptr && i < operands.count
               ? segmentWeights[tile.segment * operands.count + i]
               : weights.values[i];
  }
  forEachChunk<T>(tile.range, [&](int64_t at) {
    // All loads are issued before the first is used.
    Chunk<T> chunks[kMost] = {};
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if (i < operands.count) {
        chunks[i] = operands.run(i, own).load(at);
      }
    }
    Chunk<T> result;
#pragma unroll
    for (int e = 0; e < Chunk<T>::kLength; ++e) {
      const auto fold = [&](double factor, T& to) {
        typename Arithmetic<T>::Value total = 0;
#pragma unroll
        for (int i = 0; i < kMost; ++i) {
          if (i < operands.count) {
            total = Arithmetic<T>::step(kSum ? Op::Sum : op, i == 0, total, chunks[i].values[e],
                                        w[i] * factor);
          }
        }
        Arithmetic<T>::finish(total, scale, to);
      };
      fold(1, result.values[e]);
      if constexpr (kSum && std::is_same_v<T, double>) {
        if (!std::isfinite(result.values[e])) {
          fold(kShrink, result.values[e]);
          result.values[e] /= kShrink;
        }
      }
    }
    own.store(at, result);
  });
}

template <class Word>
__device__ __forceinline__ void copyWords(std::byte* to, const std::byte* from, int64_t bytes) {
  const int64_t words = bytes / int64_t{sizeof(Word)};
  for (int64_t i = threadIdx.x; i < words; i += kThreads) {
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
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
