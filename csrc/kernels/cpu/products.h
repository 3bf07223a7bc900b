// The dot products. Element i goes to running sum i % kLanes, which every build of loops.cpp adds
// up in one order.
#pragma once

#include <type_traits>

#include "kernels/cpu/walk.h"
#include "kernels/gram.h"

namespace adasum {
namespace {

constexpr int kDoubles = kWidth / 2;  // in a vector
using Lanes = Doubles[kLanes / kDoubles];

template <class T>
ADASUM_SHARED Doubles addProduct(Doubles a, Doubles b, Doubles sum) {
  if constexpr (std::is_same_v<T, double>) {
    return a * b + sum;
  } else {
    return addExactProduct(a, b, sum);
  }
}

ADASUM_SHARED double sumLanes(Lanes& lanes) {
#pragma GCC unroll 4
  for (int half = kLanes / kDoubles / 2; half > 0; half /= 2) {
#pragma GCC unroll 4
    for (int v = 0; v < half; ++v) {
      lanes[v] += lanes[v + half];
    }
  }
  Doubles last = lanes[0];
#pragma GCC unroll 4
  for (int half = kDoubles / 2; half > 0; half /= 2) {
#pragma GCC unroll 4
    for (int lane = 0; lane < half; ++lane) {
      last[lane] += last[lane + half];
    }
  }
  return last[0];
}

// For two inputs, all running sums stay in registers.
struct PairSums {
  Lanes aa{};
  Lanes ab{};
  Lanes bb{};

  template <class T>
  ADASUM_SHARED void add(const T* first, const T* second) {
#pragma GCC unroll 4
    for (int64_t v = 0; v < kLanes / kDoubles; v += 2) {
      const Wide a = load(first + v * kDoubles);
      const Wide b = load(second + v * kDoubles);
      aa[v] = addProduct<T>(a.low, a.low, aa[v]);
      ab[v] = addProduct<T>(a.low, b.low, ab[v]);
      bb[v] = addProduct<T>(b.low, b.low, bb[v]);
      aa[v + 1] = addProduct<T>(a.high, a.high, aa[v + 1]);
      ab[v + 1] = addProduct<T>(a.high, b.high, ab[v + 1]);
      bb[v + 1] = addProduct<T>(b.high, b.high, bb[v + 1]);
    }
  }
};

// Widening to float64 is twice as fast from memory as from a register, but not from a store that
// is still under way. So 16-bit groups wait a few steps in a queue, as float32.
template <class T>
ADASUM_SHARED void addThroughQueue(const T* a, const T* b, int64_t length, PairSums& sums) {
  constexpr int64_t kDelay = 8 * kLanes;
  alignas(64) float queue[2][kDelay];
  const auto push = [&](int64_t at) ADASUM_INLINE {
    prefetchAhead(a + at);
    prefetchAhead(b + at);
#pragma GCC unroll 4
    for (int64_t lane = 0; lane < kLanes; lane += kWidth) {
      write(queue[0] + (at & (kDelay - 1)) + lane, loadFloats(a + at + lane));
      write(queue[1] + (at & (kDelay - 1)) + lane, loadFloats(b + at + lane));
    }
  };
  for (int64_t at = 0; at < length && at < kDelay; at += kLanes) {
    push(at);
  }
  for (int64_t at = 0; at < length; at += kLanes) {
    sums.add(queue[0] + (at & (kDelay - 1)), queue[1] + (at & (kDelay - 1)));
    if (at + kDelay < length) {
      push(at + kDelay);
    }
  }
}

template <class T>
void productsOfPair(const LoopInputs& inputs, double* products) {
  const Groups<T, 2> groups(inputs, 2);
  const T* a = groups.data[0];
  const T* b = groups.data[1];
  PairSums sums;
  if constexpr (sizeof(T) == 2) {
    addThroughQueue(a, b, groups.whole, sums);
  } else {
    walkInHalves<kLanes>(groups.whole, [&](int64_t at) ADASUM_INLINE {
      prefetchAhead(a + at);
      prefetchAhead(b + at);
      sums.add(a + at, b + at);
    });
  }
  if (groups.rest > 0) {
    sums.add(groups.tail[0], groups.tail[1]);
  }
  products[0] = sumLanes(sums.aa);
  products[1] = sumLanes(sums.ab);
  products[2] = sumLanes(sums.bb);
}

// More inputs have more sums than there are registers. So a *block* of them is widened once, and
// then swept for a few products at a time.
constexpr int kBlockGroups = 8;
constexpr int kSumsInRegisters = 12;

template <int N>
using Block = Lanes[kBlockGroups][N];

template <class T, int N, int kFirst = 0>
ADASUM_SHARED void sweep(const Block<N>& block, int64_t groups, Lanes* totals) {
  constexpr int kLeft = gramProducts(N) - kFirst;
  constexpr int kCount = ceilDiv(kLeft, ceilDiv(kLeft, kSumsInRegisters));
  for (int v = 0; v < kLanes / kDoubles; ++v) {
    Doubles sums[kCount];
#pragma GCC unroll 12
    for (int p = 0; p < kCount; ++p) {
      sums[p] = totals[kFirst + p][v];
    }
#pragma GCC unroll 1
    for (int64_t group = 0; group < groups; ++group) {
#pragma GCC unroll 8
      for (int i = 0; i < N; ++i) {
#pragma GCC unroll 8
        for (int j = 0; j < N; ++j) {
          if (const int p = gramIndex(i, j) - kFirst; j <= i && p >= 0 && p < kCount) {
            sums[p] = addProduct<T>(block[group][i][v], block[group][j][v], sums[p]);
          }
        }
      }
    }
#pragma GCC unroll 12
    for (int p = 0; p < kCount; ++p) {
      totals[kFirst + p][v] = sums[p];
    }
  }
  if constexpr (kCount < kLeft) {
    sweep<T, N, kFirst + kCount>(block, groups, totals);
  }
}

template <class T, int N = 3>
void productsOfMany(const LoopInputs& inputs, double* products) {
  if constexpr (N < kMaxInputs) {
    if (inputs.count > N) {
      productsOfMany<T, N + 1>(inputs, products);
      return;
    }
  }
  const Groups<T, N> groups(inputs, N);
  Lanes totals[gramProducts(N)] = {};
  Block<N> block;
  for (int64_t at = 0; at < inputs.length;) {
    int64_t filled = 0;
    for (; filled < kBlockGroups && at < inputs.length; ++filled, at += kLanes) {
#pragma GCC unroll 8
      for (int i = 0; i < N; ++i) {
        const T* from = at < groups.whole ? groups.data[i] + at : groups.tail[i];
        prefetchAhead(from);
#pragma GCC unroll 4
        for (int64_t v = 0; v < kLanes / kDoubles; v += 2) {
          const Wide x = load(from + v * kDoubles);
          block[filled][i][v] = x.low;
          block[filled][i][v + 1] = x.high;
        }
      }
    }
    sweep<T, N>(block, filled, totals);
  }
  for (int p = 0; p < gramProducts(N); ++p) {
    products[p] = sumLanes(totals[p]);
  }
}

}  // namespace
}  // namespace adasum
