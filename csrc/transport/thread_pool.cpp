#include "transport/thread_pool.h"

#include <pthread.h>

#include <utility>

namespace adasum {
namespace {

thread_local ThreadPool* currentPool = nullptr;

}  // namespace

void ThreadPool::submit(std::function<void()> task) {
  std::unique_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  wake(lock);
}

void ThreadPool::defer(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
}

void ThreadPool::runOrWake() {
  std::unique_lock lock(mutex_);
  if (tasks_.size() == 1 && running_ == 0) {
    runNext(lock);
  }
  if (!tasks_.empty() || stopping_) {
    wake(lock);
  }
}

void ThreadPool::wake(std::unique_lock<std::mutex>& lock) {
  if (tasks_.size() > idle_ && threads_.size() < limit_ && !stopping_) {
    threads_.emplace_back(&ThreadPool::serve, this);
  }
  const bool all = stopping_;
  lock.unlock();
  all ? wake_.notify_all() : wake_.notify_one();
}

bool ThreadPool::runNextIfInside() {
  if (currentPool == nullptr || currentPool->limit_ > 1) {
    return false;
  }
  std::unique_lock lock(currentPool->mutex_);
  const bool any = !currentPool->tasks_.empty();
  if (any) {
    currentPool->runNext(lock);
  }
  return any;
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
  lock.lock();
  wake_.wait(lock, [&] { return running_ == 0; });
}

void ThreadPool::serve() {
  pthread_setname_np(pthread_self(), name_);
  std::unique_lock lock(mutex_);
  while (true) {
    ++idle_;
    wake_.wait(lock, [&] { return tasks_.empty() ? stopping_ : running_ < limit_; });
    --idle_;
    if (tasks_.empty()) {
      return;
    }
    runNext(lock);
  }
}

void ThreadPool::runNext(std::unique_lock<std::mutex>& lock) {
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  ++running_;
  lock.unlock();
  ThreadPool* outer = std::exchange(currentPool, this);
  task();
  currentPool = outer;
  task = nullptr;  // releasing a tensor can take the GIL, so not under the lock
  lock.lock();
  --running_;
}

}  // namespace adasum
