// Gloo's sends and receives cannot be polled: each completes only inside its own wait(), and a
// wait that times out closes the group's connections. A wait can, however, be aborted and taken up
// again. So a few *waiter* threads each wait for one message, and while there are more messages
// than waiters, a *timer* thread aborts their waits to give the next ones a time slice.
#pragma once

#include <condition_variable>
#include <list>
#include <unordered_map>

#include "transport/gloo/lookout.h"

namespace adasum {

class MessageWaiter {
 public:
  using Id = uint64_t;
  // Gets the error, if any. Runs on a waiter's thread, and does not throw.
  using Done = std::function<void(const std::exception_ptr&)>;

  // `gloo` must stay until join().
  explicit MessageWaiter(c10d::Backend& gloo) : lookout_(gloo) {}
  ~MessageWaiter() { join(); }

  Id add(c10::intrusive_ptr<c10d::Work> work, int peer, Done done);
  // While a thread is blocked on a message, it goes first and keeps its waiter.
  void setAwaited(Id id, bool awaited);

  // Fails all unfinished messages, now and later. For when the connections are closed, which does
  // not end a receive from any rank or a message that is halfway.
  void cancel() { lookout_.cancel(); }
  // No message may be added afterwards.
  void join();

 private:
  struct Entry {
    Id id;
    c10::intrusive_ptr<c10d::Work> work;
    int peer;
    Done done;
    Clock::time_point posted = Clock::now();
    int awaitedBy = 0;
    std::optional<Clock::time_point> sliceBegan = {};  // set while it has a waiter

    bool awaited() const { return awaitedBy > 0; }
  };
  using Entries = std::list<Entry>;

  void serve();
  void keepTime();
  bool crowded() const;
  bool allWaitersAwaited() const;
  Clock::duration sliceLength() const;
  void abortSlicesBegunBy(Clock::time_point time, size_t most);

  Lookout lookout_;
  std::mutex mutex_;
  std::condition_variable wakeWaiter_;
  std::condition_variable wakeTimer_;
  Entries queued_;
  Entries attended_;  // longest first
  std::unordered_map<Id, Entries::iterator> entries_;
  Id nextId_ = 0;
  Clock::time_point lastNews_;
  bool stopping_ = false;
  std::vector<std::thread> waiters_;
  std::thread timer_;
};

}  // namespace adasum
