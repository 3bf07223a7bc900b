#pragma once

#include "backend/monitor/rank_status.h"
#include "transport/transport.h"

namespace adasum {

// Who has left, by the group's connections on the host. They also stand in for NCCL, which need not
// notice a dead peer, and cannot notice one that has refused a call.
class FailureDetector {
 public:
  FailureDetector(std::shared_ptr<Transport> transport, RankStatus status)
      : transport_(std::move(transport)), status_(std::move(status)) {}

  // Why `call` can never end: a peer is gone without having done its part, or has refused it.
  // `sequence` is the call's number among the collectives.
  std::optional<Failure> whyStuck(const Call& call, uint64_t sequence) const;
  // Of the collective that would have had this number.
  void publishRefusal(uint64_t sequence);
  // The peers that may have caused `failure`. Must be asked before this rank disconnects.
  std::vector<int> suspects(const Operation& operation, const Failure& failure) const;

 private:
  int findLost(const Call& call, uint64_t sequence) const;

  std::shared_ptr<Transport> transport_;
  RankStatus status_;
  std::atomic<uint64_t> lastRefused_ = 0;
};

}  // namespace adasum
