// A Gram record holds the dot products of n inputs over (part of) one layer: the lower triangle
// row by row, then an exponent e. The true products are the stored ones times 2^e, which keeps
// float64 inputs near 1e±200 from overflowing or vanishing. For narrower types e is always 0.
#pragma once

#include <cmath>

#include "kernels/types.h"

namespace adasum {

ADASUM_SHARED constexpr int gramProducts(int inputs) {
  return inputs * (inputs + 1) / 2;
}

ADASUM_SHARED constexpr int gramSize(int inputs) {
  return gramProducts(inputs) + 1;
}

ADASUM_SHARED constexpr int gramIndex(int i, int j) {
  return i >= j ? gramProducts(i) + j : gramProducts(j) + i;
}

ADASUM_SHARED double gramTrace(const double* record, int inputs) {
  double trace = 0;
  for (int i = 0; i < inputs; ++i) {
    trace += record[gramIndex(i, i)];
  }
  return trace;
}

// Whether float64 inputs must be scaled and their products taken again.
ADASUM_SHARED bool gramOutOfRange(const double* record, int inputs) {
  const double trace = gramTrace(record, inputs);
  return trace < 0x1p-400 || trace > 0x1p400;
}

// The power of two to divide inputs by, given their largest magnitude.
ADASUM_SHARED int gramShift(double largest) {
  return largest > 0 && std::isfinite(largest) ? ilogb(largest) : 0;
}

ADASUM_SHARED void addGram(double* total, const double* part, int inputs) {
  const int products = gramProducts(inputs);
  const int rise = static_cast<int>(part[products] - total[products]);
  if (rise == 0) {
    for (int i = 0; i < products; ++i) {
      total[i] += part[i];
    }
    return;
  }
  // The exponent of an all-zero record means nothing and must not win.
  const bool adopt = gramTrace(part, inputs) != 0 && (rise > 0 || gramTrace(total, inputs) == 0);
  for (int i = 0; i < products; ++i) {
    total[i] = adopt ? ldexp(total[i], -rise) + part[i] : total[i] + ldexp(part[i], rise);
  }
  if (adopt) {
    total[products] = part[products];
  }
}

// Adds `count` records that lie `stride` doubles apart, in order.
ADASUM_SHARED void sumGrams(const double* parts, int64_t count, int64_t stride, int inputs,
                            double* total) {
  for (int i = 0; i < gramSize(inputs); ++i) {
    total[i] = 0;
  }
  for (int64_t part = 0; part < count; ++part) {
    addGram(total, parts + part * stride, inputs);
  }
}

}  // namespace adasum
