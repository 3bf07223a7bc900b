#include "kernels/cpu/loops.h"

#include <type_traits>

#include "kernels/cpu/products.h"
#include "kernels/fold.h"

namespace adasum {
namespace {

// Stores what `compute(inputs, at, emit)` emits for each group: vectors, and where in it they go.
template <class T, int kMost, class Compute>
ADASUM_SHARED void produce(const LoopInputs& inputs, int count, const LoopOutputs& outputs,
                           const Compute& compute) {
  Groups<T, kMost> groups(inputs, count);
  const T* data[kMost] = {};  // a copy that no store can alias
  for (int i = 0; i < count; ++i) {
    data[i] = groups.data[i];
  }
  T* const result = reinterpret_cast<T*>(outputs.result);
  T* const duplicate =
      outputs.duplicate != nullptr ? reinterpret_cast<T*>(outputs.duplicate) : result;
  const auto step = [&](int64_t at) ADASUM_INLINE {
    for (int i = 0; i < count; ++i) {
      prefetchAhead(data[i] + at);
    }
    compute(data, at, [&](int64_t lane, auto vector) ADASUM_INLINE {
      write(result + at + lane, vector);
      write(duplicate + at + lane, vector);
    });
  };
  if constexpr (kMost == 2 && sizeof(T) > 2) {
    walkInHalves<kLanes>(groups.whole, step);
  } else {  // enough streams already, or arithmetic that is slower than the memory
    for (int64_t at = 0, end = groups.whole; at < end; at += kLanes) {
      step(at);
    }
  }
  if (groups.rest > 0) {
    T last[kLanes];
    compute(groups.tail, 0,
            [&](int64_t lane, auto vector) ADASUM_INLINE { write(last + lane, vector); });
    copyFew(result + groups.whole, last, groups.rest);
    copyFew(duplicate + groups.whole, last, groups.rest);
  }
}

// See kShrink. Taking both sums costs less than a branch on a vector.
ADASUM_SHARED Doubles unlessOverflowed(Doubles sum, Doubles shrunkSum) {
  return sum * 0.0 == 0.0 ? sum : shrunkSum * (1 / kShrink);
}

// N is the number of inputs where that is worth knowing at compile time, or else 0.
template <class T, Op kOp, int N>
void combineFloating(const LoopInputs& inputs, const double* weights, double scale,
                     const LoopOutputs& outputs) {
  constexpr int kMost = N > 0 ? N : kMaxInputs;
  const int count = N > 0 ? N : inputs.count;
  const bool scaled = scale != 1;
  double w[kMost] = {};
  for (int i = 0; i < count; ++i) {
    w[i] = weights[i];
  }
  const auto fold = [&](const T* const* from, int64_t at, double factor) ADASUM_INLINE {
    const Wide first = load(from[0] + at);
    Wide total{first.low * (w[0] * factor), first.high * (w[0] * factor)};
    for (int i = 1; i < count; ++i) {
      const Wide x = load(from[i] + at);
      total.low = foldFloating(kOp, total.low, x.low * (w[i] * factor));
      total.high = foldFloating(kOp, total.high, x.high * (w[i] * factor));
    }
    return scaled ? Wide{total.low * scale, total.high * scale} : total;
  };
  produce<T, kMost>(inputs, count, outputs,
                    [&](const T* const* from, int64_t at, auto emit) ADASUM_INLINE {
#pragma GCC unroll 4
                      for (int64_t lane = 0; lane < kLanes; lane += kWidth) {
                        const Wide total = fold(from, at + lane, 1);
                        if constexpr (!std::is_same_v<T, double>) {
                          emit(lane, roundTo(T{}, narrow(total)));
                        } else if constexpr (kOp == Op::Sum) {
                          const Wide shrunk = fold(from, at + lane, kShrink);
                          emit(lane, unlessOverflowed(total.low, shrunk.low));
                          emit(lane + kDoubles, unlessOverflowed(total.high, shrunk.high));
                        } else {
                          emit(lane, total.low);
                          emit(lane + kDoubles, total.high);
                        }
                      }
                    });
}

// For two half-precision inputs, float32 is exact enough and holds twice as many lanes.
template <class T>
void sumPairInFloat32(const LoopInputs& inputs, const double* weights, const LoopOutputs& outputs) {
  const auto wa = static_cast<float>(weights[0]);
  const auto wb = static_cast<float>(weights[1]);
  produce<T, 2>(inputs, 2, outputs, [&](const T* const* from, int64_t at, auto emit) ADASUM_INLINE {
    constexpr bool kPaired = std::is_same_v<T, BFloat16> && 2 * kWidth <= kLanes;
#pragma GCC unroll 4
    for (int64_t lane = 0; lane < kLanes; lane += kPaired ? 2 * kWidth : kWidth) {
      const T* a = from[0] + at + lane;
      const T* b = from[1] + at + lane;
      if constexpr (kPaired) {
        // A word holds two elements, and masking or shifting it makes either one a float32.
        const auto x = read<Words>(a);
        const auto y = read<Words>(b);
        const Floats even = as<Floats>(x << 16) * wa + as<Floats>(y << 16) * wb;
        const Floats odd = as<Floats>(x & 0xffff0000) * wa + as<Floats>(y & 0xffff0000) * wb;
        emit(lane, roundedForBFloat16(even) >> 16 | (roundedForBFloat16(odd) & 0xffff0000));
      } else {
        emit(lane, roundTo(T{}, loadFloats(a) * wa + loadFloats(b) * wb));
      }
    }
  });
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
  visitFloating(inputs.dtype, [&]<class T>(T) {
    inputs.count == 2 ? productsOfPair<T>(inputs, products) : productsOfMany<T>(inputs, products);
  });
}

void combine(const LoopInputs& inputs, Op op, const double* weights, double scale,
             const LoopOutputs& outputs) {
  if (!isFloating(inputs.dtype)) {
    visitIntegral(inputs.dtype, [&]<class T>(T) {
      combineIntegral(inputs, opFor(inputs.dtype, op), weights, scale,
                      reinterpret_cast<T*>(outputs.result));
      if (outputs.duplicate != nullptr) {
        std::memcpy(outputs.duplicate, outputs.result, inputs.length * sizeof(T));
      }
    });
    return;
  }
  visitFloating(inputs.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      if (op == Op::Sum && inputs.count == 2 && suitsFloat32(weights, scale)) {
        sumPairInFloat32<T>(inputs, weights, outputs);
        return;
      }
    }
    const auto loop = op == Op::Min       ? combineFloating<T, Op::Min, 0>
                      : op == Op::Max     ? combineFloating<T, Op::Max, 0>
                      : op == Op::Product ? combineFloating<T, Op::Product, 0>
                      : inputs.count == 2 ? combineFloating<T, Op::Sum, 2>
                                          : combineFloating<T, Op::Sum, 0>;
    loop(inputs, weights, scale, outputs);
  });
}

void copy(std::byte* to, const std::byte* from, int64_t bytes) {
  constexpr int kLine = 64;
  const int64_t done = walkInHalves<kLine>(bytes, [&](int64_t at) ADASUM_INLINE {
    for (size_t part = 0; part < kLine; part += sizeof(Words)) {
      write(to + at + part, read<Words>(from + at + part));
    }
  });
  std::memcpy(to + done, from + done, bytes - done);
}

// Each step can be undone, so a change of one word always changes a sum of these.
template <class Word>
ADASUM_SHARED Word hashed(Word word, Word place) {
  word += place * 0x9e3779b1U;
  word = (word ^ word >> 16) * 0x85ebca6bU;
  word = (word ^ word >> 13) * 0xc2b2ae35U;
  return word ^ word >> 16;
}

uint32_t checksum(const std::byte* data, Range part, std::byte* copy) {
  Words lanes{};
  Words sums{};
  for (int lane = 0; lane < kWidth; ++lane) {
    lanes[lane] = lane;
  }
  const int64_t done = walkInHalves<4 * kLanes>(part.size(), [&](int64_t offset) ADASUM_INLINE {
    prefetchAhead(data + part.begin + offset);
    for (int lane = 0; lane < kLanes; lane += kWidth) {
      const int64_t at = part.begin + offset + int64_t{4} * lane;
      const auto words = read<Words>(data + at);
      sums += hashed<Words>(words, lanes + static_cast<uint32_t>(at / 4));
      if (copy != nullptr) {
        write(copy + at, words);
      }
    }
  });
  uint32_t sum = 0;
  for (int lane = 0; lane < kWidth; ++lane) {
    sum += sums[lane];
  }
  for (int64_t at = part.begin + done; at < part.end; at += 4) {
    const int64_t bytes = part.end - at < 4 ? part.end - at : 4;
    uint32_t word = 0;
    std::memcpy(&word, data + at, bytes);
    sum += hashed(word, static_cast<uint32_t>(at / 4));
    if (copy != nullptr) {
      std::memcpy(copy + at, &word, bytes);
    }
  }
  return sum;
}

}  // namespace

const Loops ADASUM_LOOPS{ADASUM_LOOPS_NAME, gram, combine, copy, checksum};

}  // namespace adasum
