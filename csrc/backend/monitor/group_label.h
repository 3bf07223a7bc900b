#pragma once

#include <string>
#include <vector>

namespace adasum {

// A group as torch knows it.
struct GroupLabel {
  std::string name;
  std::vector<int> globalRanks;
};

}  // namespace adasum
