#include "transport/gloo/gloo_messenger.h"

#include "common/thread.h"
#include "transport/tensors.h"

namespace adasum {
namespace {

using namespace std::chrono_literals;

constexpr size_t kWaiters = 4;
// A waiter must have time to enter wait(), or even a complete message counts as aborted.
constexpr Clock::duration kShortestSlice = 200us;
constexpr Clock::duration kLongestSlice = 10ms;

}  // namespace

Messenger::Id GlooMessenger::post(TaggedMessage message) {
  const auto [peer, data, bytes] = message.message;
  std::vector tensors{bytesAt(data, bytes, at::kCPU)};
  auto work = message.outgoing ? gloo_->send(tensors, peer, message.tag)
              : peer >= 0      ? gloo_->recv(tensors, peer, message.tag)
                               : gloo_->recvAnysource(tensors, message.tag);
  const std::scoped_lock lock(mutex_);
  if (entries_.size() >= waiters_.size() && waiters_.size() < kWaiters) {
    waiters_.push_back(startThread("adasum-waiter", [this] { serve(); }));
  }
  if (entries_.size() >= kWaiters && !timer_.joinable()) {
    timer_ = startThread("adasum-timer", [this] { keepTime(); });
  }
  const Id id = nextId_++;
  entries_[id] =
      queued_.insert(queued_.end(), {id, std::move(work), peer, std::move(message.done)});
  lastNews_ = Clock::now();
  wakeWaiter_.notify_one();
  if (entries_.size() == kWaiters + 1) {
    wakeTimer_.notify_one();
  }
  return id;
}

void GlooMessenger::setAwaited(Id id, bool awaited) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end()) {
    return;
  }
  const Entries::iterator entry = found->second;
  entry->awaitedBy += awaited ? 1 : -1;
  if (awaited && !entry->sliceBegan) {
    queued_.splice(queued_.begin(), queued_, entry);
    if (attended_.size() == kWaiters) {
      abortSlicesBegunBy(Clock::now(), 1);
    }
  }
}

void GlooMessenger::join() {
  cancel();
  std::unique_lock lock(mutex_);
  stopping_ = true;
  std::vector<std::thread> threads = std::exchange(waiters_, {});
  if (timer_.joinable()) {
    threads.push_back(std::move(timer_));
  }
  lock.unlock();
  wakeWaiter_.notify_all();
  wakeTimer_.notify_one();
  std::ranges::for_each(threads, &std::thread::join);
  monitor_.join();
}

void GlooMessenger::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    wakeWaiter_.wait(lock, [&] { return stopping_ || !queued_.empty(); });
    if (queued_.empty()) {
      return;
    }
    const auto entry = queued_.begin();
    attended_.splice(attended_.end(), queued_, entry);
    entry->sliceBegan = Clock::now();
    lock.unlock();

    std::exception_ptr error;
    bool ended = true;
    try {
      // Our own Work keeps the group's timeout.
      ended = monitor_.wait(*entry->work, entry->peer, entry->posted, kCentury);
    } catch (...) {
      error = std::current_exception();
    }

    lock.lock();
    entry->sliceBegan.reset();
    if (!ended) {
      const bool goesFirst = entry->awaited() && !allWaitersAwaited();
      queued_.splice(goesFirst ? queued_.begin() : queued_.end(), attended_, entry);
      continue;
    }
    Entries finished;
    finished.splice(finished.end(), attended_, entry);
    entries_.erase(entry->id);
    lastNews_ = Clock::now();
    lock.unlock();
    entry->done(entry->peer >= 0 || error ? entry->peer : entry->work->sourceRank(), error);
    finished.clear();  // releasing a tensor can take the GIL
    lock.lock();
  }
}

void GlooMessenger::keepTime() {
  std::unique_lock lock(mutex_);
  while (true) {
    wakeTimer_.wait(lock, [&] { return stopping_ || crowded(); });
    const auto begin = Clock::now();
    if (wakeTimer_.wait_for(lock, sliceLength(), [&] { return stopping_; })) {
      return;
    }
    if (crowded()) {
      abortSlicesBegunBy(begin + kShortestSlice / 2, kWaiters);
    }
  }
}

bool GlooMessenger::crowded() const {
  return entries_.size() > kWaiters;
}

bool GlooMessenger::allWaitersAwaited() const {
  return std::ranges::count_if(attended_, &Entry::awaited) == kWaiters;
}

// Going round all messages takes a sixteenth of the time since anything happened, up to a second,
// which bounds both the lateness and the CPU used.
Clock::duration GlooMessenger::sliceLength() const {
  const auto round = std::min<Clock::duration>((Clock::now() - lastNews_) / 16, 1s);
  const auto slices = static_cast<int64_t>(entries_.size() / kWaiters + 1);
  return std::clamp(round / slices, kShortestSlice, kLongestSlice);
}

void GlooMessenger::abortSlicesBegunBy(Clock::time_point time, size_t most) {
  // Awaited messages keep their waiters, unless that would leave none for the rest.
  const bool keepAwaited = !allWaitersAwaited();
  size_t left = keepAwaited ? most : 1;
  for (const Entry& entry : attended_) {
    if (left > 0 && entry.sliceBegan <= time && !(keepAwaited && entry.awaited())) {
      entry.work->abort();
      --left;
    }
  }
}

}  // namespace adasum
