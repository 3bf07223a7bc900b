#include "backend/thread_pool.h"

#include <pthread.h>

#include <utility>

namespace adasum {
namespace {

thread_local const ThreadPool* currentPool = nullptr;

}  // namespace

void ThreadPool::submit(std::function<void()> task) {
  {
    const std::scoped_lock lock(mutex_);
    if (tasks_.size() >= idle_ && threads_.size() < limit_) {
      threads_.emplace_back(&ThreadPool::serve, this);
    }
    tasks_.push_back(std::move(task));
  }
  wake_.notify_one();
}

bool ThreadPool::inside() const {
  return currentPool == this;
}

void ThreadPool::helpIfInside() {
  if (inside()) {
    std::unique_lock lock(mutex_);
    runQueued(lock);
  }
}

void ThreadPool::join() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  std::vector<std::thread> threads = std::exchange(threads_, {});
  lock.unlock();
  wake_.notify_all();
  for (std::thread& thread : threads) {
    thread.join();
  }
}

void ThreadPool::serve() {
  pthread_setname_np(pthread_self(), name_);
  currentPool = this;
  std::unique_lock lock(mutex_);
  for (runQueued(lock); !stopping_; runQueued(lock)) {
    ++idle_;
    wake_.wait(lock, [&] { return stopping_ || !tasks_.empty(); });
    --idle_;
  }
}

void ThreadPool::runQueued(std::unique_lock<std::mutex>& lock) {
  while (!tasks_.empty()) {
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    task = nullptr;  // releasing a tensor can take the GIL, so not under the lock
    lock.lock();
  }
}

}  // namespace adasum
