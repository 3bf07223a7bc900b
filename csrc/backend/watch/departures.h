#pragma once

#include "backend/watch/roll_call.h"
#include "transport/transport.h"

namespace adasum {

// NCCL need not notice a dead peer, so the group's connections on the host stand in for it.
class Departures {
 public:
  Departures(std::shared_ptr<Transport> transport, RollCall rollCall)
      : transport_(std::move(transport)), rollCall_(std::move(rollCall)) {}

  // A peer that is gone without having done its part of `call`, or -1. `sequence` is the call's
  // number among the collectives.
  int findLost(const Call& call, uint64_t sequence) const;

 private:
  std::shared_ptr<Transport> transport_;
  RollCall rollCall_;
};

}  // namespace adasum
