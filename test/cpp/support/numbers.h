// Test data in every floating format, and Adasum straight from its definition.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/types.h"

namespace adasum::test {

using Vector = std::vector<long double>;

inline const std::vector kFloating{DType::F16, DType::BF16, DType::F32, DType::F64};

// A 16-bit format, decoded and rounded by arithmetic alone.
struct SmallFormat {
  int fraction;
  int bias;

  double decode(uint16_t bits) const {
    const int exponent = (bits & 0x7fff) >> fraction;
    const int digits = bits & ((1 << fraction) - 1);
    const double magnitude = exponent == 2 * bias + 1 ? (digits == 0 ? INFINITY : NAN)
                             : exponent == 0
                                 ? std::ldexp(digits, 1 - bias - fraction)
                                 : std::ldexp(digits + (1 << fraction), exponent - bias - fraction);
    return (bits & 0x8000) != 0 ? -magnitude : magnitude;
  }

  uint16_t encode(double value) const {
    const int infinity = (2 * bias + 1) << fraction;
    if (std::isnan(value)) {
      return infinity | 1 << (fraction - 1);
    }
    const double magnitude = std::min(std::abs(value), std::ldexp(1, bias + 1));
    const int exponent = std::max(std::ilogb(magnitude), 1 - bias);
    const auto digits =
        static_cast<int>(std::nearbyint(std::ldexp(magnitude, fraction - exponent)));
    return (((exponent + bias - 1) << fraction) + digits) | (std::signbit(value) ? 0x8000 : 0);
  }
};

inline constexpr SmallFormat kHalf{10, 15};
inline constexpr SmallFormat kBFloat{7, 127};

// Elements of a floating dtype. They start `skew` elements off alignment.
class Array {
 public:
  Array(DType dtype, const Vector& values, int skew = 0)
      : dtype_(dtype), skew_(skew * sizeOf(dtype)), bytes_(skew_ + values.size() * sizeOf(dtype)) {
    for (size_t i = 0; i < values.size(); ++i) {
      visitFloating(dtype, [&]<class T>(T stored) {
        if constexpr (std::is_floating_point_v<T>) {
          stored = static_cast<T>(values[i]);
        } else {
          stored.bits = format().encode(static_cast<double>(values[i]));
        }
        std::memcpy(data() + i * sizeof(T), &stored, sizeof(T));
      });
    }
  }

  std::byte* data() { return bytes_.data() + skew_; }
  int64_t size() const { return (std::ssize(bytes_) - skew_) / sizeOf(dtype_); }
  std::vector<std::byte> bits() const { return {bytes_.begin() + skew_, bytes_.end()}; }

  Vector values() const {
    Vector values(size());
    for (size_t i = 0; i < values.size(); ++i) {
      visitFloating(dtype_, [&]<class T>(T stored) {
        std::memcpy(&stored, bytes_.data() + skew_ + i * sizeof(T), sizeof(T));
        if constexpr (std::is_floating_point_v<T>) {
          values[i] = stored;
        } else {
          values[i] = format().decode(stored.bits);
        }
      });
    }
    return values;
  }

 private:
  SmallFormat format() const { return dtype_ == DType::F16 ? kHalf : kBFloat; }

  DType dtype_;
  int64_t skew_;
  std::vector<std::byte> bytes_;
};

inline long double dot(const Vector& a, const Vector& b) {
  long double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    sum += a[i] * b[i];
  }
  return sum;
}

inline Vector mix(long double x, Vector a, long double y, const Vector& b) {
  for (size_t i = 0; i < a.size(); ++i) {
    a[i] = x * a[i] + y * b[i];
  }
  return a;
}

inline Vector adasum(const Vector& a, const Vector& b) {
  const long double aa = dot(a, a);
  const long double bb = dot(b, b);
  const long double ab = dot(a, b);
  return mix(aa > 0 ? 1 - ab / (2 * aa) : 1, a, bb > 0 ? 1 - ab / (2 * bb) : 1, b);
}

inline Vector tree(std::vector<Vector> level) {
  while (level.size() > 1) {
    std::vector<Vector> next;
    for (size_t i = 0; i < level.size(); i += 2) {
      next.push_back(i + 1 < level.size() ? adasum(level[i], level[i + 1]) : level[i]);
    }
    level = std::move(next);
  }
  return level[0];
}

// Like gradients: a shared direction, and noise of each rank's own.
inline Vector gradient(int64_t length, unsigned layer, unsigned rank) {
  std::mt19937 shared(layer);
  std::mt19937 own(1000003 * (rank + 1) + layer);
  std::uniform_real_distribution<double> uniform(-1, 1);
  Vector values(length);
  for (long double& value : values) {
    value = (uniform(shared) < 0 ? -1 : 1) + 0.9 * uniform(own);
  }
  return values;
}

// The worst element's error, over the largest value that an input or the result has there.
inline double error(const Vector& got, const Vector& expected, const std::vector<Vector>& inputs) {
  long double worst = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    long double magnitude = std::abs(expected[i]);
    for (const Vector& input : inputs) {
      magnitude = std::max(magnitude, std::abs(input[i]));
    }
    const long double off = std::isnan(got.at(i)) ? INFINITY : std::abs(got[i] - expected[i]);
    worst = std::max(worst, off == 0 ? 0 : off / magnitude);
  }
  return static_cast<double>(worst);
}

inline double tolerance(DType dtype) {
  return dtype == DType::F16    ? 0x1p-10
         : dtype == DType::BF16 ? 0x1p-7
         : dtype == DType::F32  ? 1e-6
                                : 1e-12;
}

}  // namespace adasum::test
