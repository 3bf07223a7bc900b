// Completing a future runs the user's callbacks, which may block. So that is done here, and never
// on a thread that moves data.
//
// Callbacks may make collective calls, which all ranks must make in one order. So jobs run one at a
// time, in the order of their *places*. But a callback may also wait for a later future. So when
// all running jobs are *stuck*, that is, have run for a while, the next starts on a spare thread.
// Its collective calls then wait until the earlier jobs have returned. Any number of jobs may wait
// for later ones, so the spare threads have no limit.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <vector>

#include "common/clock.h"

namespace adasum {

class Callbacks {
 public:
  static constexpr std::chrono::milliseconds kStuckAfter{100};
  // For jobs that need no order. They go ahead of the others, first come first served.
  static constexpr uint64_t kNoPlace = 0;

  ~Callbacks() { join(); }

  // Comes first, and throws if there can be no thread.
  void start();
  // Comes before post(), and holds back later places until then.
  void reserve(uint64_t place);
  // Jobs do not throw.
  void post(uint64_t place, std::function<void()> job);

  bool idle() const;
  // Whether this thread is inside one of its jobs.
  bool runsThisThread() const;
  // These return whether they got there in time. The second concerns the job that this thread is
  // in, of any group, if that has a place.
  bool waitUntilIdle(Clock::duration most);
  static bool waitForEarlierJobs(Clock::duration most);

  // Finishes all jobs. Later ones run on the thread that posts them.
  void join();

 private:
  struct Running {
    uint64_t place;
    Clock::time_point since;
  };

  void addThread();
  void addSpareThread();
  void serve();

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<uint64_t, std::function<void()>> queue_;  // no job yet where only reserved
  std::list<Running> running_;                            // oldest first
  std::vector<std::thread> threads_;
  bool lacksThread_ = false;
  bool stopping_ = false;
};

}  // namespace adasum
