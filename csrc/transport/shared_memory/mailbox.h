// Who moves the messages. A thread that waits for one *helps*, which spares it two hand-offs. While
// nobody helps, the mailbox's own thread does the work. Waking that for each message would cost
// more than most messages take, so it looks in every millisecond for as long as the mailbox is in
// use.
#pragma once

#include <condition_variable>
#include <thread>

#include "transport/shared_memory/matcher.h"

namespace adasum {

class Mailbox final : public Messenger {
 public:
  Mailbox(std::shared_ptr<SharedSegment> segment, CopyBytes copy);
  ~Mailbox() override { join(); }

  Id post(TaggedMessage message) override;
  // It stops once it would have to sleep. What is left goes on at once in the background.
  void help(const std::function<bool()>& ended, int peer, Clock::time_point deadline) override;
  void cancel() override;
  void join() override;

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool advance();
  // Unlocks.
  void reportEnded(Lock& lock);
  void serve();
  void work();
  void failIfPeerIsLost();
  void wakeThread();

  std::shared_ptr<SharedSegment> segment_;
  std::mutex mutex_;
  std::condition_variable wake_;
  Matcher matcher_;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<int> helpers_ = 0;
  std::atomic<bool> helped_ = false;  // since the thread last looked in
  std::atomic<bool> stopping_ = false;
  Clock::time_point lastAdded_;
  bool looksIn_ = false;
  bool calledFor_ = false;
  std::thread thread_;
};

}  // namespace adasum
