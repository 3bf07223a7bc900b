// Whether the ranks of a host have the cores to spin, or to use more threads.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <span>

#include "common/clock.h"

namespace adasum {

class Cores {
 public:
  // What each rank tells the others, in shared memory.
  struct alignas(64) Report {
    std::atomic<int> core;  // that it was last seen on, plus one
    std::atomic<int> threads;
    std::array<std::atomic<uint64_t>, 16> affinity;
  };

  // `quota` is the cores' worth of time that the cgroup allows.
  Cores(std::span<Report> reports, int localRank, double quota);

  Report& report() const { return reports_[localRank_]; }

  // See Transport.
  int takeThreads(int threads);
  int threadsOf(int localRank) const { return std::max(1, reports_[localRank].threads.load()); }

  // Polls `ready` for as long as that is likely to cost less than sleeping, and returns whether it
  // came true. `lagging` says whether we wait for a local rank. In the `background`, the thread
  // shares its core with its caller.
  bool spinUntil(const std::function<bool()>& ready, const std::function<bool(int)>& lagging,
                 bool background);

 private:
  int perRank(Clock::time_point now);
  int count();
  bool sharesCoreWith(const std::function<bool(int)>& lagging) const;
  bool moveToAnotherCore() const;

  std::span<Report> reports_;
  int localRank_;
  double quota_;
  std::atomic<int> perRank_ = 0;
  std::atomic<Clock::time_point> counted_{};
};

}  // namespace adasum
