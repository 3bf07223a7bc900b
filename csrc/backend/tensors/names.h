// Torch's values as users spell them.
#pragma once

#include "backend/compat.h"

namespace adasum {

inline std::string nameOf(at::ScalarType type) {
  return std::string(c10::getDtypeNames(type).first);
}

inline const char* nameOf(c10d::ReduceOp::RedOpType op) {
  constexpr std::array kNames{"SUM",  "AVG", "PRODUCT", "MIN",        "MAX",
                              "BAND", "BOR", "BXOR",    "PREMUL_SUM", "ADASUM"};
  static_assert(kNames.size() == kAdasumOp + 1);
  return op < kNames.size() ? kNames[op] : "an unknown op";
}

}  // namespace adasum
