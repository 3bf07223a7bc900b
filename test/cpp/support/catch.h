// Debian 12 ships Catch2 2, and later systems Catch2 3.
#pragma once

#ifdef ADASUM_CATCH3
#include <catch2/catch_all.hpp>

using Catch::Approx;

inline auto Contains(const std::string& text) {
  return Catch::Matchers::ContainsSubstring(text);
}
#else
#include <catch2/catch.hpp>

using Catch::Contains;
#endif
