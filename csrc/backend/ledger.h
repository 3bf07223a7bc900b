#pragma once

#include "backend/roll_call.h"

namespace adasum {

using OperationPtr = std::shared_ptr<Operation>;

// A group's sequence numbers, its unfinished operations, and whether it still works.
// The first lost message breaks the group for good, since ranks no longer agree on what comes next.
class Ledger {
 public:
  struct Setup {
    std::optional<RollCall> rollCall;
    std::chrono::milliseconds timeout;
    bool blockingWait;
    std::function<void()> disconnect;  // makes whatever is in flight fail, here and on the peers
  };

  explicit Ledger(Setup setup) : setup_(std::move(setup)), timeout_(setup_.timeout) {}

  bool blockingWait() const { return setup_.blockingWait; }
  std::chrono::milliseconds timeout() const { return timeout_; }
  void setTimeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }

  // The number of collectives so far.
  uint64_t sequence() const;
  OperationPtr open(const Call& call, std::unique_ptr<Fence> fence = nullptr);
  std::vector<OperationPtr> pending();
  // Those, and maybe some that are done. Never asks the device, which could block.
  std::vector<OperationPtr> recent() const;

  bool broken() const;
  void throwIfBroken() const;

  // Breaks the group, if this is its first failure, and returns the error for `operation`.
  std::exception_ptr fail(const Operation& operation, std::string cause);

  // Breaks the group without asking who is missing.
  void abort(const std::string& reason);
  // Refuses further calls and leaves the connections alone.
  void close();

 private:
  bool markBroken(const std::string& reason);
  void failStreamsAndDisconnect(const std::string& reason);

  Setup setup_;
  std::atomic<std::chrono::milliseconds> timeout_;

  mutable std::mutex failing_;  // held for the whole handling of a failure; taken before mutex_
  mutable std::mutex mutex_;
  uint64_t sequence_ = 0;
  std::vector<OperationPtr> pending_;
  size_t sweepAt_ = 0;
  std::string whyBroken_;
};

}  // namespace adasum
