// Reductions over the threads of a block, in a fixed order. All threads must call them.
#pragma once

#include <cuda_runtime.h>

namespace adasum {

inline constexpr int kThreads = 256;
inline constexpr int kWarpSize = 32;
inline constexpr int kWarps = kThreads / kWarpSize;

// Folds each of the N values across the block, into `result` in shared memory.
template <int N, class Fold>
__device__ __forceinline__ void reduceBlock(const double (&values)[N], double* result, Fold fold) {
  __shared__ double byWarp[kWarps][N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    double value = values[i];
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      value = fold(value, __shfl_down_sync(0xffffffff, value, distance));
    }
    if (threadIdx.x % kWarpSize == 0) {
      byWarp[threadIdx.x / kWarpSize][i] = value;
    }
  }
  __syncthreads();
  if (threadIdx.x < N) {
    double value = byWarp[0][threadIdx.x];
    for (int warp = 1; warp < kWarps; ++warp) {
      value = fold(value, byWarp[warp][threadIdx.x]);
    }
    result[threadIdx.x] = value;
  }
  __syncthreads();
}

template <int N>
__device__ __forceinline__ void sumBlock(const double (&values)[N], double* result) {
  reduceBlock(values, result, [](double a, double b) { return a + b; });
}

__device__ __forceinline__ double maxBlock(double value) {
  __shared__ double result;
  const double values[1] = {value};
  reduceBlock(values, &result, [](double a, double b) { return fmax(a, b); });
  return result;
}

}  // namespace adasum
