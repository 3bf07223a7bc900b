#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace adasum {

// Starts threads as tasks need them, up to a limit. With a limit of one, tasks run in order.
class ThreadPool {
 public:
  ThreadPool(const char* name, size_t limit) : name_(name), limit_(limit) {}
  ~ThreadPool() { join(); }

  // Tasks do not throw.
  void submit(std::function<void()> task);

  // On one of the pool's threads, runs what is queued, so that a task may wait for a later one.
  // Elsewhere, does nothing.
  void helpIfInside();

  bool inside() const;

  // Finishes all tasks.
  void join();

 private:
  void serve();
  void runQueued(std::unique_lock<std::mutex>& lock);

  const char* name_;
  size_t limit_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> threads_;
  size_t idle_ = 0;
  bool stopping_ = false;
};

}  // namespace adasum
