#pragma once

#include <map>

#include "backend/engine/callbacks.h"
#include "backend/engine/operation.h"
#include "common/forks.h"

namespace adasum {

// What a group's calls, Works and threads share: the order of calls, the unfinished operations, and
// whether the group still works. Works outlive their group, so this holds no store or connection
// once closed.
//
// The first lost message breaks the group for good, since ranks no longer agree on what comes next.
class GroupState : public std::enable_shared_from_this<GroupState> {
 public:
  struct OnFailure {
    // These run in this order. The first gives the ranks that may be to blame.
    std::function<std::vector<int>(const Operation&, const Failure&)> suspect;
    std::function<void()> disconnect;  // makes whatever is in flight fail, here and on the peers
    std::function<Diagnosis(const Operation&, const Failure&, const std::vector<int>& suspects)>
        diagnose;
    // Last, since it may take long, and lets streams run on over undefined data.
    std::function<void()> freeStreams;
  };

  // A thread's time in Engine::submit(). While it has the *turn*, no other thread's call is
  // numbered or handed on, so all parts of the backend see calls in one order. Waiting for the turn
  // ends when the group breaks or closes, and on Ctrl-C.
  class CallScope {
   public:
    // Throws if the group can no longer be used.
    CallScope(GroupState& state, bool takeTurn);
    ~CallScope();
    CallScope(const CallScope&) = delete;
    CallScope& operator=(const CallScope&) = delete;

    void passTurn();

   private:
    GroupState& state_;
    bool hasTurn_;
  };

  GroupState(GroupLabel label, std::chrono::milliseconds timeout, bool blockingWait,
             OnFailure onFailure);

  const std::shared_ptr<const GroupLabel>& label() const { return label_; }
  bool inForkedChild() const { return home_.inForkedChild(); }
  bool blockingWait() const { return blockingWait_; }
  std::chrono::milliseconds timeout() const { return timeout_; }
  void setTimeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }

  // The number of collectives so far.
  uint64_t sequence() const { return sequence_; }
  // Numbers the operation, and tracks it until forget(), or on a stream until it is seen to end.
  // Throws if it may read what another group's failure has left undefined.
  void open(const OperationPtr& operation, Operation::State state);
  void forget(const Operation& operation);
  // Oldest first. Some may have ended; this never asks the device, which could block.
  std::vector<OperationPtr> tracked(bool collectivesOnly = false) const;
  // Forgets the operations on streams that have ended. A failure stays until it has been acted on.
  void pollStreams();

  // Whether a thread has waited for a call since this was last asked.
  bool takeWaited() { return waited_.exchange(false, std::memory_order_relaxed); }
  void noteWait() { waited_.store(true, std::memory_order_relaxed); }

  bool broken() const { return health_ != Health::Working; }
  bool closed() const { return closed_; }
  // Throws what a call would, if the group is broken or closed.
  void throwIfUnusable() const;
  // Waits for the collectives whose results a stream may already use, and throws likewise unless
  // all such have succeeded.
  void confirmCalls();
  // Breaks the group, if this is its first failure. Returns the first, once it is known who is
  // missing.
  Failure fail(const Operation& operation, Failure cause);
  // Likewise, and throws that to the program.
  [[noreturn]] void failAndThrow(const Operation& operation, Failure cause);
  // Likewise, but never waits for another thread's failure, which may be waiting for this one's.
  void failUnlessBroken(const Operation& operation, Failure cause);
  // Breaks the group without asking who is missing.
  void abort(Failure::Kind reason);

  // Returns at once unless the group is failing.
  void waitUntilPeersAreTold() const;
  // The program has been given an error, and may use its other groups again.
  // A call on a stream can fail before it `willBreak` the group.
  void noteErrorSeen(bool willBreak = false) const;

  // Refuses further calls, and leaves the connections alone. Returns whether it was open.
  bool close(Failure::Kind reason);
  // After close(), waits until no thread is in Engine::submit().
  void waitForCallScopes();
  // Once all operations have ended, lets go of what OnFailure holds.
  void release();

  // For the futures of collectives, and of sends and receives.
  Callbacks collectiveCallbacks;
  Callbacks messageCallbacks;
  bool insideCallback() const;

 private:
  enum class Health : uint8_t {
    Working,
    Telling,  // disconnecting and diagnosing
    Freeing,  // spreading to other groups, and freeing streams
    Broken,
  };
  using Key = std::pair<Clock::time_point, const Operation*>;

  void breakWith(Failure failure, const Operation* operation);
  // Returns those that a stream has relied on.
  std::vector<OperationPtr> failOnStreams(const Failure& failure);
  void moveTo(Health health, const Failure& failure);
  bool isFailing() const { return broken() && health_ != Health::Broken; }
  Failure firstFailure() const;

  std::shared_ptr<const GroupLabel> label_;
  HomeProcess home_;
  bool blockingWait_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<uint64_t> sequence_ = 0;
  std::atomic<bool> waited_ = true;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::atomic<Health> health_ = Health::Working;  // this and the next are written under the lock
  std::atomic<bool> closed_ = false;
  Failure failure_{Failure::Kind::Destroyed};  // why it is broken, or else closed
  // For a failure that begins in this group.
  decltype(Failure::seenAt) seenAt_ = std::make_shared<std::atomic<Clock::time_point>>(kNever);
  std::shared_ptr<const OnFailure> onFailure_;
  std::map<Key, OperationPtr> tracked_;
  std::atomic<bool> cutOffReliedOnCall_ = false;
  size_t pollAt_ = 0;
  int openScopes_ = 0;
  bool turnTaken_ = false;
};

}  // namespace adasum
