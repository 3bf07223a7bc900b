// Ranks as errors name them.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace adasum {

// "rank 3", "ranks 0, 1, 4-7". The ranks are in order.
inline std::string listRanks(const std::vector<int>& ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0; first < ranks.size();) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) {
      ++last;
    }
    text += (first > 0 ? ", " : "") + std::to_string(ranks[first]);
    if (last > first + 1) {
      text += "-" + std::to_string(ranks[last]);
      first = last;
    }
    ++first;
  }
  return text;
}

// "float32 on ranks 0-2; float64 on rank 3"
inline std::string listByRanks(const std::map<std::string, std::vector<int>>& ranksWith) {
  std::string text;
  for (const auto& [value, ranks] : ranksWith) {
    text += (text.empty() ? "" : "; ") + value + " on " + listRanks(ranks);
  }
  return text;
}

}  // namespace adasum
