// The weighted sum and the other folds. An element's result depends on its own inputs alone, so not
// on where a payload is cut. Like simd.h, this is local to each build of loops.cpp.
#pragma once

#include <type_traits>

#include "kernels/cpu/walk.h"
#include "kernels/fold.h"

namespace adasum {
namespace {

// Stores what `compute(inputs, at, emit)` emits for each group: vectors, and where in it they go.
template <class T, int kMost, int kGroup = kLanes, class Compute>
ADASUM_SHARED void produce(const LoopInputs& inputs, int count, const LoopOutputs& outputs,
                           const Compute& compute) {
  Groups<T, kMost, kGroup> groups(inputs, count);
  const T* data[kMost] = {};  // a copy that no store can alias
  for (int i = 0; i < count; ++i) {
    data[i] = groups.data[i];
  }
  T* const result = reinterpret_cast<T*>(outputs.result);
  T* const duplicate =
      outputs.duplicate != nullptr ? reinterpret_cast<T*>(outputs.duplicate) : result;
  const auto step = [&](int64_t at) ADASUM_INLINE {
    // First, since an output may be an input too, and another core may have it.
    prefetchAhead</*kToWrite=*/true>(result + at);
    prefetchAhead</*kToWrite=*/true>(duplicate + at);
    for (int i = 0; i < count; ++i) {
      prefetchAhead(data[i] + at);
    }
    compute(data, at, [&](int64_t lane, auto vector) ADASUM_INLINE {
      write(result + at + lane, vector);
      write(duplicate + at + lane, vector);
    });
  };
  if constexpr (kMost == 2 && sizeof(T) * kGroup >= 64) {
    walkInHalves<kGroup>(groups.whole, step);
  } else {  // enough streams already, or arithmetic that is slower than the memory
    for (int64_t at = 0, end = groups.whole; at < end; at += kGroup) {
      step(at);
    }
  }
  if (groups.rest > 0) {
    T last[kGroup];
    compute(groups.tail, 0,
            [&](int64_t lane, auto vector) ADASUM_INLINE { write(last + lane, vector); });
    copyFew<T, kGroup / 2>(result + groups.whole, last, groups.rest);
    copyFew<T, kGroup / 2>(duplicate + groups.whole, last, groups.rest);
  }
}

// See kShrink. Taking both sums costs less than a branch on a vector.
ADASUM_SHARED Doubles unlessOverflowed(Doubles sum, Doubles shrunkSum) {
  return sum * 0.0 == 0.0 ? sum : shrunkSum * (1 / kShrink);
}

// Emits the result for kWidth elements, which `input(i)` loads.
template <class T, class Input, class Emit>
ADASUM_SHARED void foldInFloat64(Op op, const Input& input, int count, const double* weights,
                                 double scale, const Emit& emit) {
  const auto fold = [&](double factor) ADASUM_INLINE {
    const Wide first = input(0);
    Wide total{first.low * (weights[0] * factor), first.high * (weights[0] * factor)};
    for (int i = 1; i < count; ++i) {
      const Wide x = input(i);
      total.low = foldFloating(op, total.low, x.low * (weights[i] * factor));
      total.high = foldFloating(op, total.high, x.high * (weights[i] * factor));
    }
    return Wide{total.low * scale, total.high * scale};
  };
  const Wide total = fold(1);
  if constexpr (!std::is_same_v<T, double>) {
    emit(0, roundTo(T{}, narrow(total)));
  } else if (op == Op::Sum) {
    const Wide shrunk = fold(kShrink);
    emit(0, unlessOverflowed(total.low, shrunk.low));
    emit(kDoubles, unlessOverflowed(total.high, shrunk.high));
  } else {
    emit(0, total.low);
    emit(kDoubles, total.high);
  }
}

// N is the number of inputs where that is worth knowing at compile time, or else 0.
template <class T, Op kOp, int N>
void foldFew(const LoopInputs& inputs, const double* weights, double scale,
             const LoopOutputs& outputs) {
  constexpr int kMost = N > 0 ? N : kMaxInputs;
  const int count = N > 0 ? N : inputs.count;
  double w[kMost] = {};
  for (int i = 0; i < count; ++i) {
    w[i] = weights[i];
  }
  produce<T, kMost>(
      inputs, count, outputs, [&](const T* const* from, int64_t at, auto emit) ADASUM_INLINE {
#pragma GCC unroll 4
        for (int64_t lane = 0; lane < kLanes; lane += kWidth) {
          foldInFloat64<T>(
              kOp, [&](int i) ADASUM_INLINE { return load(from[i] + at + lane); }, count, w, scale,
              [&](int64_t part, auto vector) ADASUM_INLINE { emit(lane + part, vector); });
        }
      });
}

// For any number of inputs.
template <class T>
void foldMany(const LoopInputs& inputs, Op op, const double* weights, double scale, T* result) {
  for (int64_t at = 0; at < inputs.length; at += kWidth) {
    const int64_t length = (Range{at, at + kWidth} & Range{0, inputs.length}).size();
    T padded[kWidth] = {};
    T* const to = length == kWidth ? result + at : padded;
    const auto input = [&](int i) ADASUM_INLINE {
      const T* from = reinterpret_cast<const T*>(inputs.data[i]) + at;
      prefetchAhead(from);
      if (length < kWidth) {
        copyFew<T, kWidth / 2>(padded, from, length);
      }
      return load(length < kWidth ? padded : from);
    };
    foldInFloat64<T>(op, input, inputs.count, weights, scale,
                     [&](int64_t part, auto vector) ADASUM_INLINE { write(to + part, vector); });
    if (length < kWidth) {
      copyFew<T, kWidth / 2>(result + at, padded, length);
    }
  }
}

// Float64 would round to the same bits.
void addPairOfFloats(const LoopInputs& inputs, const LoopOutputs& outputs) {
  produce<float, 2>(
      inputs, 2, outputs, [&](const float* const* from, int64_t at, auto emit) ADASUM_INLINE {
#pragma GCC unroll 4
        for (int64_t lane = 0; lane < kLanes; lane += kWidth) {
          emit(lane, loadFloats(from[0] + at + lane) + loadFloats(from[1] + at + lane));
        }
      });
}

struct TwoVectors {
  Floats first;
  Floats second;
};

// For 16-bit inputs, float32 is exact enough and holds twice as many lanes.
template <class T, int N>
void sumInFloat32(const LoopInputs& inputs, const double* weights, double scale,
                  const LoopOutputs& outputs) {
  constexpr int kMost = N > 0 ? N : kMaxInputs;
  constexpr bool kPaired = std::is_same_v<T, BFloat16>;
  const int count = N > 0 ? N : inputs.count;
  const auto narrowScale = static_cast<float>(scale);
  float w[kMost] = {};
  for (int i = 0; i < count; ++i) {
    w[i] = static_cast<float>(weights[i]);
  }
  // Two vectors of elements. A word holds two bfloat16, and a shift or a mask makes either a
  // float32.
  const auto loadTwo = [](const T* from) ADASUM_INLINE {
    if constexpr (kPaired) {
      const auto pairs = read<Words>(from);
      return TwoVectors{as<Floats>(pairs << 16), as<Floats>(pairs & 0xffff0000)};
    } else {
      return TwoVectors{loadFloats(from), loadFloats(from + kWidth)};
    }
  };
  const auto sumTwo = [&](const T* const* from, int64_t at, float factor) ADASUM_INLINE {
    auto [first, second] = loadTwo(from[0] + at);
    first *= w[0] * factor;
    second *= w[0] * factor;
    for (int i = 1; i < count; ++i) {
      const auto [a, b] = loadTwo(from[i] + at);
      first += a * (w[i] * factor);
      second += b * (w[i] * factor);
    }
    return TwoVectors{first * narrowScale, second * narrowScale};
  };
  produce<T, kMost, 2 * kLanes>(
      inputs, count, outputs, [&](const T* const* from, int64_t at, auto emit) ADASUM_INLINE {
#pragma GCC unroll 4
        for (int64_t lane = 0; lane < int64_t{2} * kLanes; lane += int64_t{2} * kWidth) {
          auto [first, second] = sumTwo(from, at + lane, 1);
          if constexpr (kPaired) {
            // Bfloat16 has float32's range, so the sum may only have overflowed on the way.
            if (anyNaN((first + second) * 0)) [[unlikely]] {
              const auto [a, b] = sumTwo(from, at + lane, 0x1p-16F);
              first = first * 0 == 0 ? first : a * 0x1p16F;
              second = second * 0 == 0 ? second : b * 0x1p16F;
            }
            emit(lane, roundedForBFloat16(first) >> 16 | (roundedForBFloat16(second) & 0xffff0000));
          } else {
            emit(lane, roundTo(T{}, first));
            emit(lane + kWidth, roundTo(T{}, second));
          }
        }
      });
}

template <class T>
void combineFloating(const LoopInputs& inputs, Op op, const double* weights, double scale,
                     const LoopOutputs& outputs) {
  if (inputs.count > kMaxInputs) {
    foldMany(inputs, op, weights, scale, reinterpret_cast<T*>(outputs.result));
    return;
  }
  const bool pair = inputs.count == 2;
  if (std::is_same_v<T, float> && op == Op::Sum && pair && weights[0] == 1 && weights[1] == 1 &&
      scale == 1) {
    addPairOfFloats(inputs, outputs);
    return;
  }
  auto loop = op == Op::Min       ? foldFew<T, Op::Min, 0>
              : op == Op::Max     ? foldFew<T, Op::Max, 0>
              : op == Op::Product ? foldFew<T, Op::Product, 0>
              : pair              ? foldFew<T, Op::Sum, 2>
                                  : foldFew<T, Op::Sum, 0>;
  if constexpr (sizeof(T) == 2) {
    bool suits = op == Op::Sum && suitsFloat32(scale);
    for (int i = 0; i < inputs.count; ++i) {
      suits = suits && suitsFloat32(weights[i]);
    }
    loop = !suits ? loop : pair ? sumInFloat32<T, 2> : sumInFloat32<T, 0>;
  }
  loop(inputs, weights, scale, outputs);
}

template <class T>
void combineIntegral(const LoopInputs& inputs, Op op, const double* weights, double scale,
                     T* result) {
  // A block at a time, so that the compiler can vectorize across elements.
  constexpr int64_t kBlock = 256;
  T total[kBlock];
  T scaled[kBlock];
  for (int64_t at = 0; at < inputs.length; at += kBlock) {
    const int64_t length = (Range{at, at + kBlock} & Range{0, inputs.length}).size();
    const auto times = [&](const T* from, double factor) {
      for (int64_t e = 0; factor != 1 && e < length; ++e) {
        scaled[e] = scaleIntegral(from[e], factor);
      }
      return factor != 1 ? scaled : from;
    };
    const auto input = [&](int i) {
      return times(reinterpret_cast<const T*>(inputs.data[i]) + at, weights[i]);
    };
    std::memcpy(total, input(0), length * sizeof(T));
    for (int i = 1; i < inputs.count; ++i) {
      const T* from = input(i);
      const auto foldWith = [&](Op known) ADASUM_INLINE {
        for (int64_t e = 0; e < length; ++e) {
          total[e] = foldIntegral(known, total[e], from[e]);
        }
      };
      // A constant op leaves no branch in the loop.
      op == Op::Sum       ? foldWith(Op::Sum)
      : op == Op::Min     ? foldWith(Op::Min)
      : op == Op::Max     ? foldWith(Op::Max)
      : op == Op::Product ? foldWith(Op::Product)
      : op == Op::BitAnd  ? foldWith(Op::BitAnd)
      : op == Op::BitOr   ? foldWith(Op::BitOr)
                          : foldWith(Op::BitXor);
    }
    std::memcpy(result + at, times(total, scale), length * sizeof(T));
  }
}

}  // namespace
}  // namespace adasum
