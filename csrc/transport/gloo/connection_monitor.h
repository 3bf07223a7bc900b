// When a connection closes, Gloo wakes neither a send that is under way nor a receive whose header
// has come. So while a wait goes on, a thread asks now and then whether its peer is lost, and
// aborts the wait if so.
#pragma once

#include <condition_variable>
#include <list>
#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "common/clock.h"

namespace adasum {

// Keeps our messages apart from the user's sends and receives on the same connections.
inline constexpr int kReservedTag = 0x7ADA5000;
// So many tags after it are never sent on. Tags pick one of Gloo's contexts, of which there is one
// for each network interface.
inline constexpr int kReservedTags = 16;

bool isConnectionLost(c10d::Backend& gloo, int peer);

class ConnectionMonitor {
 public:
  explicit ConnectionMonitor(c10d::Backend& gloo) : gloo_(gloo) {}
  ~ConnectionMonitor() { join(); }
  ConnectionMonitor(const ConnectionMonitor&) = delete;
  ConnectionMonitor& operator=(const ConnectionMonitor&) = delete;

  // As Work::wait(), which returns false if somebody else has aborted it. A `peer` of -1 is any
  // rank.
  bool wait(c10d::Work& work, int peer, Clock::time_point posted,
            std::chrono::milliseconds timeout);
  // Ends all waits, now and later. What has arrived still succeeds.
  void cancel();
  // After the last wait. From then on, `gloo` may go.
  void join();

 private:
  struct Wait {
    c10d::Work* work;
    int peer;
    Clock::time_point posted;
  };

  void run();
  bool cannotEnd(int peer) const;
  void abortThoseThatCannotEnd();

  c10d::Backend& gloo_;
  std::mutex mutex_;
  std::condition_variable stop_;
  std::list<Wait> waits_;
  std::set<int> lostPeers_;
  bool cancelled_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace adasum
