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

  // Queues a task without waking a thread. runOrWake() must follow: it runs the task on the calling
  // thread if nothing is ahead of it, which saves two hand-offs.
  void defer(std::function<void()> task);
  void runOrWake();

  // Inside a task of a pool that runs tasks in order, runs the next one, so that a task may wait
  // for a later one. Returns whether it did.
  static bool runNextIfInside();

  // Finishes all tasks.
  void join();

 private:
  void wake(std::unique_lock<std::mutex>& lock);
  void serve();
  void runNext(std::unique_lock<std::mutex>& lock);

  const char* name_;
  size_t limit_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> threads_;
  size_t idle_ = 0;
  size_t running_ = 0;
  bool stopping_ = false;
};

}  // namespace adasum
