#include "backend/operation.h"

#include <thread>

namespace adasum {
namespace {

using namespace std::chrono_literals;

constexpr auto kInterruptPeriod = 100ms;

std::atomic<void (*)()> interruptCheck = nullptr;

// Events cannot wake a thread with a deadline, so they are polled. The pause grows with the time
// already spent, which bounds both the lateness and the CPU used.
void pause(Clock::duration waited) {
  if (waited < 2ms) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min<Clock::duration>(waited / 64, 1ms));
  }
}

}  // namespace

std::exception_ptr backendError(const std::string& message) {
  return std::make_exception_ptr(c10::DistBackendError("adasum: " + message));
}

std::string causeOf(const std::exception& error) {
  const auto* torchError = dynamic_cast<const c10::Error*>(&error);
  return torchError != nullptr ? torchError->what_without_backtrace() : error.what();
}

void setInterruptCheck(void (*check)()) {
  interruptCheck = check;
}

Operation::Operation(const Call& call, uint64_t sequence, std::unique_ptr<Fence> fence)
    : call_(call), sequence_(sequence), fence_(std::move(fence)), fenceReached_(!fence_) {}

std::string Operation::title() const {
  if (call_.collective()) {
    return c10::str(call_.name, " #", sequence_);
  }
  const char* direction = call_.type == c10d::OpType::SEND ? " to rank " : " from rank ";
  return call_.peer < 0 ? call_.name : c10::str(call_.name, direction, call_.peer);
}

void Operation::finish(std::exception_ptr error) {
  {
    const std::scoped_lock lock(mutex_);
    if (!error_ && !(hostFinished_ && fenceReached_)) {
      error_ = std::move(error);
    }
    hostFinished_ = true;
  }
  changed_.notify_all();
}

bool Operation::done() {
  std::unique_lock lock(mutex_);
  if (!error_ && hostFinished_ && !fenceReached_) {
    lock.unlock();
    if (!fence_->reached()) {
      return false;
    }
    if (!fence_->sound()) {
      finish(backendError(title() + " failed: NCCL reported an error or a timeout"));
    }
    lock.lock();
    fenceReached_ = true;
  }
  return hostFinished_;
}

std::exception_ptr Operation::error() const {
  const std::scoped_lock lock(mutex_);
  return error_;
}

bool Operation::blockThread(Clock::time_point deadline) {
  const auto begin = Clock::now();
  for (auto nextCheck = begin + kInterruptPeriod; !done();) {
    const auto now = Clock::now();
    if (now >= deadline) {
      return false;
    }
    if (now >= nextCheck) {
      nextCheck = now + kInterruptPeriod;
      if (const auto check = interruptCheck.load()) {
        check();
      }
    }
    std::unique_lock lock(mutex_);
    if (hostFinished_) {
      lock.unlock();
      pause(now - begin);
    } else {
      changed_.wait_until(lock, std::min(deadline, nextCheck));
    }
  }
  return true;
}

void Operation::blockCurrentStream() {
  if (fence_) {
    fence_->blockCurrentStream();
  }
}

}  // namespace adasum
