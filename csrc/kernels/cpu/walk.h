// How the loops move through their inputs. Like simd.h, it is local to each build of loops.cpp.
#pragma once

#include "kernels/cpu/loops.h"
#include "kernels/cpu/simd.h"

namespace adasum {
namespace {

// Loops take a *group* of this many elements in a step, whatever the width of the vectors.
constexpr int kLanes = 16;

// Calls step(at) for each whole `kStep` of `length`, and returns where they end. A stream or two of
// reads cannot keep the memory busy, so it takes the two halves in turns.
template <int kStep, class Step>
ADASUM_SHARED int64_t walkInHalves(int64_t length, const Step& step) {
  const int64_t steps = length / kStep;
  int64_t at = 0;
  int64_t other = ceilDiv(steps, 2) * kStep;
  for (int64_t left = steps; left > 0; --left) {
    step(at);
    const int64_t next = at + kStep;
    at = other;
    other = next;
  }
  return steps * kStep;
}

// Copies fewer than 2 * kMost elements. A call of memcpy would cost more than a small layer's sums.
template <class T, int kMost>
ADASUM_SHARED void copyFew(T* to, const T* from, int64_t count) {
  if (count >= kMost) {
    std::memcpy(to, from, kMost * sizeof(T));
    std::memcpy(to + count - kMost, from + count - kMost, kMost * sizeof(T));
  } else if constexpr (kMost > 1) {
    copyFew<T, kMost / 2>(to, from, count);
  }
}

// The inputs as whole groups, and then a *tail* that is padded with zeros to be one more.
template <class T, int kMost, int kGroup = kLanes>
struct Groups {
  const T* data[kMost];
  const T* tail[kMost];
  int64_t whole;
  int64_t rest;
  T padded[kMost][kGroup];

  ADASUM_SHARED Groups(const LoopInputs& inputs, int count)
      : whole(inputs.length / kGroup * kGroup), rest(inputs.length - whole) {
    for (int i = 0; i < count; ++i) {
      data[i] = reinterpret_cast<const T*>(inputs.data[i]);
      tail[i] = padded[i];
      std::memset(padded[i], 0, sizeof(padded[i]));
      copyFew<T, kGroup / 2>(padded[i], data[i] + whole, rest);
    }
  }
};

}  // namespace
}  // namespace adasum
