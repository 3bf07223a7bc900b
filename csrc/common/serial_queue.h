#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace adasum {

// Runs jobs one at a time, in order, on a thread that starts with the first.
class SerialQueue {
 public:
  explicit SerialQueue(const char* name) : name_(name) {}
  ~SerialQueue() { join(); }

  // Throws if there can be no thread. For those whose post() must not fail later.
  void start();
  // Jobs do not throw.
  void post(std::function<void()> job);

  // If the queue is idle, holds it until release(), so that the caller can run a job itself and
  // save two hand-offs.
  bool claim();
  void release();

  // Finishes all jobs. None may be posted afterwards.
  void join();

 private:
  void startLocked();
  void serve();

  const char* name_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  bool busy_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace adasum
