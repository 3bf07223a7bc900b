#pragma once

#include <vector>

namespace adasum {

inline std::vector<int> peersOf(int rank, int size) {
  std::vector<int> peers;
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank) {
      peers.push_back(peer);
    }
  }
  return peers;
}

}  // namespace adasum
