#include "kernels/cpu/loops.h"

#include <type_traits>

#include "kernels/cpu/simd.h"
#include "kernels/fold.h"
#include "kernels/gram.h"

namespace adasum {
namespace {

// Element i goes to running sum i % kLanes, whatever the width of the processor's vectors.
constexpr int kLanes = 16;
constexpr int kVectors = kLanes / kWidth;

// The elements after the last whole group of kLanes, padded with zeros to be one.
template <class T>
struct Tail {
  T values[kMaxInputs][kLanes];
  int64_t begin;
  size_t bytes;

  explicit Tail(const LoopInputs& inputs)
      : begin(inputs.length / kLanes * kLanes), bytes((inputs.length - begin) * sizeof(T)) {
    for (int i = 0; i < inputs.count && bytes > 0; ++i) {
      std::memset(values[i], 0, sizeof(values[i]));
      std::memcpy(values[i], inputs.data[i] + begin * sizeof(T), bytes);
    }
  }
};

template <class T>
ADASUM_SHARED Doubles addProduct(Doubles a, Doubles b, Doubles sum) {
  if constexpr (std::is_same_v<T, double>) {
    return a * b + sum;
  } else {
    return addExactProduct(a, b, sum);
  }
}

template <class T, int N>
ADASUM_SHARED void addProducts(const T* const* inputs, int64_t at,
                               Wide (&sums)[gramProducts(N)][kVectors]) {
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    Wide x[N];
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i) {
      x[i] = load(inputs[i] + at + int64_t{v} * kWidth);
#pragma GCC unroll 8
      for (int j = 0; j <= i; ++j) {
        Wide& sum = sums[gramIndex(i, j)][v];
        sum.low = addProduct<T>(x[i].low, x[j].low, sum.low);
        sum.high = addProduct<T>(x[i].high, x[j].high, sum.high);
      }
    }
  }
}

__attribute__((noinline)) double sumLanes(const Wide (&sums)[kVectors]) {
  double lanes[kLanes];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    store(lanes + int64_t{v} * kWidth, sums[v]);
  }
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) {
      lanes[lane] += lanes[lane + half];
    }
  }
  return lanes[0];
}

template <class T, int N = 2>
void gramOf(const LoopInputs& inputs, double* products) {
  if constexpr (N < kMaxInputs) {
    if (inputs.count > N) {
      gramOf<T, N + 1>(inputs, products);
      return;
    }
  }
  const Tail<T> tail(inputs);
  const T* data[N];
  const T* padded[N];
  for (int i = 0; i < N; ++i) {
    data[i] = reinterpret_cast<const T*>(inputs.data[i]);
    padded[i] = tail.values[i];
  }
  Wide sums[gramProducts(N)][kVectors] = {};
  for (int64_t at = 0, end = tail.begin; at < end; at += kLanes) {
    for (int i = 0; i < N; ++i) {
      prefetchAhead(data[i] + at);
    }
    addProducts<T, N>(data, at, sums);
  }
  if (tail.bytes > 0) {
    addProducts<T, N>(padded, 0, sums);
  }
  for (int p = 0; p < gramProducts(N); ++p) {
    products[p] = sumLanes(sums[p]);
  }
}

// N is the number of inputs where that is worth knowing at compile time, or else 0.
template <class T, Op kOp, int N>
void combineFloating(const LoopInputs& inputs, const double* weights, double scale, T* result) {
  const int count = N > 0 ? N : inputs.count;
  Tail<T> tail(inputs);
  const T* data[kMaxInputs] = {};
  const T* padded[kMaxInputs] = {};
  double w[kMaxInputs] = {};
  for (int i = 0; i < count; ++i) {
    data[i] = reinterpret_cast<const T*>(inputs.data[i]);
    padded[i] = tail.values[i];
    w[i] = weights[i];
  }
  const auto run = [&](const T* const* from, int64_t length, T* to) __attribute__((always_inline)) {
    for (int64_t at = 0; at < length; at += kWidth) {
      prefetchAhead(from[0] + at);
      const Wide first = load(from[0] + at);
      Wide total{first.low * w[0], first.high * w[0]};
      for (int i = 1; i < count; ++i) {
        prefetchAhead(from[i] + at);
        const Wide x = load(from[i] + at);
        total.low = foldFloating(kOp, total.low, x.low * w[i]);
        total.high = foldFloating(kOp, total.high, x.high * w[i]);
      }
      store(to + at, scale == 1 ? total : Wide{total.low * scale, total.high * scale});
    }
  };
  run(data, tail.begin, result);
  if (tail.bytes > 0) {
    run(padded, kLanes, tail.values[0]);
    std::memcpy(result + tail.begin, tail.values[0], tail.bytes);
  }
}

// For two half-precision inputs, float32 is exact enough and holds twice as many lanes.
template <class T>
void sumPairInFloat32(const LoopInputs& inputs, const double* weights, T* result) {
  const auto wa = static_cast<float>(weights[0]);
  const auto wb = static_cast<float>(weights[1]);
  const auto run = [&](const T* a, const T* b, int64_t length,
                       T* to) __attribute__((always_inline)) {
    constexpr bool kPaired = std::is_same_v<T, BFloat16> && 2 * kWidth <= kLanes;
    for (int64_t at = 0; at < length; at += kPaired ? 2 * kWidth : kWidth) {
      prefetchAhead(a + at);
      prefetchAhead(b + at);
      if constexpr (kPaired) {
        // A word holds two elements, and masking or shifting it makes either one a float32.
        const auto x = read<Words>(a + at);
        const auto y = read<Words>(b + at);
        const Floats even = as<Floats>(x << 16) * wa + as<Floats>(y << 16) * wb;
        const Floats odd = as<Floats>(x & 0xffff0000) * wa + as<Floats>(y & 0xffff0000) * wb;
        write(to + at, roundedForBFloat16(even) >> 16 | (roundedForBFloat16(odd) & 0xffff0000));
      } else {
        storeFloats(to + at, loadFloats(a + at) * wa + loadFloats(b + at) * wb);
      }
    }
  };
  Tail<T> tail(inputs);
  run(reinterpret_cast<const T*>(inputs.data[0]), reinterpret_cast<const T*>(inputs.data[1]),
      tail.begin, result);
  if (tail.bytes > 0) {
    run(tail.values[0], tail.values[1], kLanes, tail.values[0]);
    std::memcpy(result + tail.begin, tail.values[0], tail.bytes);
  }
}

// Large weights mean cancellation, and tiny ones could leave float32's range.
bool suitsFloat32(const double* weights, double scale) {
  return scale == 1 && weights[0] >= 0x1p-8 && weights[0] <= 2 && weights[1] >= 0x1p-8 &&
         weights[1] <= 2;
}

template <class T>
void combineIntegral(const LoopInputs& inputs, Op op, const double* weights, double scale,
                     T* result) {
  // A block at a time, so that the compiler can vectorize across elements.
  constexpr int64_t kBlock = 256;
  T total[kBlock] = {};
  for (int64_t at = 0; at < inputs.length; at += kBlock) {
    const int64_t length = (Range{at, at + kBlock} & Range{0, inputs.length}).size();
    for (int i = 0; i < inputs.count; ++i) {
      const T* from = reinterpret_cast<const T*>(inputs.data[i]) + at;
      for (int64_t e = 0; e < length; ++e) {
        const T x = scaleIntegral(from[e], weights[i]);
        total[e] = i == 0 ? x : foldIntegral(op, total[e], x);
      }
    }
    for (int64_t e = 0; e < length; ++e) {
      result[at + e] = scaleIntegral(total[e], scale);
    }
  }
}

void gram(const LoopInputs& inputs, double* products) {
  visitFloating(inputs.dtype, [&]<class T>(T) { gramOf<T>(inputs, products); });
}

void combine(const LoopInputs& inputs, Op op, const double* weights, double scale,
             std::byte* result) {
  if (!isFloating(inputs.dtype)) {
    visitIntegral(inputs.dtype, [&]<class T>(T) {
      combineIntegral(inputs, opFor(inputs.dtype, op), weights, scale,
                      reinterpret_cast<T*>(result));
    });
    return;
  }
  visitFloating(inputs.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      if (op == Op::Sum && inputs.count == 2 && suitsFloat32(weights, scale)) {
        sumPairInFloat32(inputs, weights, reinterpret_cast<T*>(result));
        return;
      }
    }
    const auto loop = op == Op::Min       ? combineFloating<T, Op::Min, 0>
                      : op == Op::Max     ? combineFloating<T, Op::Max, 0>
                      : op == Op::Product ? combineFloating<T, Op::Product, 0>
                      : inputs.count == 2 ? combineFloating<T, Op::Sum, 2>
                                          : combineFloating<T, Op::Sum, 0>;
    loop(inputs, weights, scale, reinterpret_cast<T*>(result));
  });
}

}  // namespace

const Loops ADASUM_LOOPS{ADASUM_LOOPS_NAME, gram, combine};

}  // namespace adasum
