#include "backend/watch/departures.h"

namespace adasum {

// Rank 0 watches everyone and everyone watches rank 0, which disconnects when it finds a loss.
int Departures::findLost(const Call& call, uint64_t sequence) const {
  const int first = call.collective() ? 0 : call.peer;
  const int last = call.collective() && transport_->rank() == 0 ? transport_->size() - 1 : first;
  for (int peer = std::max(first, 0); peer <= last; ++peer) {
    if (peer == transport_->rank() || !transport_->lost(peer)) {
      continue;
    }
    // Messages are not numbered, so any peer that left in good order may have sent this one.
    const RollCall::Farewell farewell = rollCall_.farewellOf(peer);
    if (call.collective() ? farewell.collectives < sequence : !farewell.inGoodOrder) {
      return peer;
    }
  }
  return -1;
}

}  // namespace adasum
