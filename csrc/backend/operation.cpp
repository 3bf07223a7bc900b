#include "backend/operation.h"

#include "transport/thread_pool.h"

namespace adasum {
namespace {

using namespace std::chrono_literals;

constexpr auto kInterruptPeriod = 100ms;

std::atomic<void (*)()> interruptCheck = nullptr;

}  // namespace

std::exception_ptr backendError(const std::string& message) {
  return std::make_exception_ptr(c10::DistBackendError("adasum: " + message));
}

std::string causeOf(const std::exception& error) {
  const auto* torchError = dynamic_cast<const c10::Error*>(&error);
  return torchError != nullptr ? torchError->what_without_backtrace() : error.what();
}

std::string causeOf(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& failure) {
    return causeOf(failure);
  }
}

void setInterruptCheck(void (*check)()) {
  interruptCheck = check;
}

void checkForInterrupt() {
  if (const auto check = interruptCheck.load()) {
    check();
  }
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
    try {
      if (!fence_->reached()) {
        return false;
      }
    } catch (const std::exception& failure) {
      finish(backendError(title() + " failed: " + causeOf(failure)));
      return true;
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
      checkForInterrupt();
    }
    // In a future's callback, this may be the very thread that has to do the work.
    if (ThreadPool::runNextIfInside()) {
      continue;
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
