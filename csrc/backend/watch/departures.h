#pragma once

#include "backend/watch/roll_call.h"
#include "transport/transport.h"

namespace adasum {

// Who has left, by the group's connections on the host. They also stand in for NCCL, which need not
// notice a dead peer.
class Departures {
 public:
  Departures(std::shared_ptr<Transport> transport, RollCall rollCall)
      : transport_(std::move(transport)), rollCall_(std::move(rollCall)) {}

  // A peer that is gone without having done its part of `call`, or -1. `sequence` is the call's
  // number among the collectives.
  int findLost(const Call& call, uint64_t sequence) const;
  // The peers that may have caused `failure`. Must be asked before this rank disconnects.
  std::vector<int> suspects(const Operation& operation, const Failure& failure) const;

 private:
  std::shared_ptr<Transport> transport_;
  RollCall rollCall_;
};

}  // namespace adasum
