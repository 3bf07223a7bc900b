#pragma once

#include <condition_variable>

#include "backend/fence.h"
#include "transport/pause.h"

namespace adasum {

inline constexpr std::chrono::milliseconds kCentury = std::chrono::years(100);

// What was asked for.
struct Call {
  c10d::OpType type;
  const char* name;
  c10::Device device = at::kCPU;
  int peer = -1;  // of a send, or of a receive that names one

  bool collective() const { return !c10d::isP2POp(type); }
};

std::exception_ptr backendError(const std::string& message);
// The message alone, without the C++ backtrace that torch's errors carry.
std::string causeOf(const std::exception& error);
std::string causeOf(const std::exception_ptr& error);

// Runs now and then during a long wait, and may throw to end it. Lets Python handle Ctrl-C.
void setInterruptCheck(void (*check)());
void checkForInterrupt();

// How far one call has come. It has a part on the host and, if it runs on a stream, a fence.
// It holds no tensors, so tracking it keeps no memory alive.
class Operation {
 public:
  Operation(const Call& call, uint64_t sequence, std::unique_ptr<Fence> fence);

  const Call& call() const { return call_; }
  uint64_t sequence() const { return sequence_; }
  Clock::time_point started() const { return started_; }
  bool onStream() const { return fence_ != nullptr; }
  Fence& fence() { return *fence_; }
  // "all_reduce #12", "recv from rank 3"
  std::string title() const;

  // Ends the host's part. An error ends the whole; the first one stays.
  void finish(std::exception_ptr error = nullptr);

  bool done();
  std::exception_ptr error() const;

  // The two kinds of waiting. The first returns whether the operation is done.
  bool blockThread(Clock::time_point deadline = Clock::time_point::max());
  void blockCurrentStream();

 private:
  Call call_;
  uint64_t sequence_;
  Clock::time_point started_ = Clock::now();
  std::unique_ptr<Fence> fence_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  bool hostFinished_ = false;
  bool fenceReached_;
  std::exception_ptr error_;
};

}  // namespace adasum
