#include "common/serial_queue.h"

#include <utility>

#include "common/thread.h"

namespace adasum {

void SerialQueue::start() {
  const std::scoped_lock lock(mutex_);
  startLocked();
}

void SerialQueue::startLocked() {
  if (!thread_.joinable()) {
    thread_ = startThread(name_, [this] { serve(); });
  }
}

void SerialQueue::post(std::function<void()> job) {
  {
    const std::scoped_lock lock(mutex_);
    startLocked();
    jobs_.push_back(std::move(job));
  }
  changed_.notify_one();
}

bool SerialQueue::claim() {
  const std::scoped_lock lock(mutex_);
  return jobs_.empty() && !std::exchange(busy_, true);
}

void SerialQueue::release() {
  const std::scoped_lock lock(mutex_);
  busy_ = false;
  if (!jobs_.empty()) {
    changed_.notify_one();
  }
}

void SerialQueue::join() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  std::thread thread = std::move(thread_);
  lock.unlock();
  changed_.notify_one();
  if (thread.joinable()) {
    thread.join();
  }
}

void SerialQueue::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return jobs_.empty() ? stopping_ : !busy_; });
    if (jobs_.empty()) {
      return;
    }
    std::function<void()> job = std::exchange(jobs_.front(), nullptr);
    jobs_.pop_front();
    busy_ = true;
    lock.unlock();
    job();
    job = nullptr;  // releasing a tensor can take the GIL
    lock.lock();
    busy_ = false;
  }
}

}  // namespace adasum
