#pragma once

#include <cstddef>
#include <cstdint>

// Marks code that both the host and CUDA compile. Always inlined, so that no copy built for one
// instruction set can be linked into the code of another.
#ifdef __CUDACC__
#define ADASUM_SHARED __host__ __device__ __forceinline__
#else
#define ADASUM_SHARED inline __attribute__((always_inline))
#endif

namespace adasum {

enum class DType : uint8_t { F16, BF16, F32, F64, I8, U8, I16, U16, I32, U32, I64, U64, Bool };

enum class Op : uint8_t { Adasum, Sum, Average, Min, Max, Product, BitAnd, BitOr, BitXor };

// The Gram matrix costs n²/2 dot products, so more inputs than this are reduced in stages.
inline constexpr int kMaxInputs = 8;

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// Calls `visit` with a value of the C++ type that stores the floating `dtype`.
template <class Visit>
inline __attribute__((always_inline)) auto visitFloating(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::F16:
      return visit(Half{});
    case DType::BF16:
      return visit(BFloat16{});
    case DType::F32:
      return visit(float{});
    default:
      return visit(double{});
  }
}

template <class Visit>
inline __attribute__((always_inline)) auto visitIntegral(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::I8:
      return visit(int8_t{});
    case DType::I16:
      return visit(int16_t{});
    case DType::U16:
      return visit(uint16_t{});
    case DType::I32:
      return visit(int32_t{});
    case DType::U32:
      return visit(uint32_t{});
    case DType::I64:
      return visit(int64_t{});
    case DType::U64:
      return visit(uint64_t{});
    default:
      return visit(uint8_t{});
  }
}

ADASUM_SHARED constexpr bool isFloating(DType dtype) {
  return dtype <= DType::F64;
}

inline int64_t sizeOf(DType dtype) {
  const auto size = [](auto value) { return int64_t{sizeof(value)}; };
  return isFloating(dtype) ? visitFloating(dtype, size) : visitIntegral(dtype, size);
}

ADASUM_SHARED constexpr int64_t ceilDiv(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

ADASUM_SHARED constexpr int64_t roundUp(int64_t value, int64_t multiple) {
  return ceilDiv(value, multiple) * multiple;
}

// The elements [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  ADASUM_SHARED int64_t size() const { return end - begin; }
  ADASUM_SHARED bool empty() const { return end <= begin; }
  ADASUM_SHARED Range operator&(Range other) const {
    const int64_t first = begin > other.begin ? begin : other.begin;
    const int64_t last = end < other.end ? end : other.end;
    return {first, last > first ? last : first};
  }
};

}  // namespace adasum
