// Measures how long this rank waits for the others, and reports a straggler.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "backend/monitor/group_label.h"
#include "collectives/stragglers.h"
#include "common/clock.h"

namespace adasum {

class Lateness {
 public:
  // A call's place among those that the caller makes without waiting.
  struct Arrival {
    uint64_t signature = 0;
    bool afterWait = false;
    // On a stream: whether the device has run out of work. Until it has, a late host costs nothing.
    std::function<bool()> deviceIsIdle = {};
  };

  struct Report {
    Straggler straggler;  // by its global rank
    double secondsLost = 0;
  };

  Lateness(std::shared_ptr<const GroupLabel> label, int rank, bool warns)
      : label_(std::move(label)), own_{.lastRank = rank}, warns_(warns && rank == 0) {}

  // These two are for the thread that runs a call.
  const Waits& own() const { return own_; }
  void noteAgreement(Clock::time_point called, const Arrival& arrival, const Waits& everyones);

  Report report() const;

 private:
  std::shared_ptr<const GroupLabel> label_;
  Waits own_;
  bool warns_;
  Clock::time_point agreed_ = Clock::now();
  uint64_t firstOfRound_ = 0;
  Clock::duration longestOfRound_{};
  mutable std::mutex mutex_;
  Stragglers stragglers_;
};

}  // namespace adasum
