#pragma once

#include <vector>

#include "collectives/schedule.h"

namespace adasum {

// A group's options, after the Python package has parsed them and compared them across ranks.
struct Settings {
  Algorithm algorithm = Algorithm::Tree;
  std::vector<int> nodeOfRank;
  bool blockingWait = false;
  bool watchdog = true;
};

}  // namespace adasum
