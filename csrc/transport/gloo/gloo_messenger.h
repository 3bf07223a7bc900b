// Gloo's sends and receives cannot be polled: each completes only inside its own wait(), and a
// wait that times out closes the group's connections. A wait can, however, be aborted and taken up
// again. So a few *waiter* threads each wait for one message, and while there are more messages
// than waiters, a *timer* thread aborts their waits to give the next ones a time slice.
#pragma once

#include <condition_variable>
#include <list>
#include <unordered_map>

#include "transport/gloo/connection_monitor.h"
#include "transport/messenger.h"

namespace adasum {

class GlooMessenger final : public Messenger {
 public:
  explicit GlooMessenger(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}
  ~GlooMessenger() override { join(); }

  Id post(TaggedMessage message) override;
  // While a thread is blocked on a message, it goes first and keeps its waiter.
  void setAwaited(Id id, bool awaited) override;
  // Closing the connections ends neither a receive from any rank nor a message that is halfway.
  void cancel() override { monitor_.cancel(); }
  void join() override;

 private:
  struct Entry {
    Id id;
    c10::intrusive_ptr<c10d::Work> work;
    int peer;
    TaggedMessage::Done done;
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

  c10::intrusive_ptr<c10d::Backend> gloo_;
  ConnectionMonitor monitor_{*gloo_};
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
