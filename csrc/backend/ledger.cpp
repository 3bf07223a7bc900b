#include "backend/ledger.h"

#include <iostream>

namespace adasum {

uint64_t Ledger::sequence() const {
  const std::scoped_lock lock(mutex_);
  return sequence_;
}

OperationPtr Ledger::open(const Call& call, std::unique_ptr<Fence> fence) {
  std::unique_lock lock(mutex_);
  sequence_ += call.collective() ? 1 : 0;
  auto operation = std::make_shared<Operation>(call, sequence_, std::move(fence));
  if (operation->onStream() && !whyBroken_.empty()) {
    operation->finish(backendError(operation->title() + " failed: " + whyBroken_));
  }
  pending_.push_back(operation);
  const bool sweep = pending_.size() > sweepAt_;
  lock.unlock();
  if (sweep) {
    pending();
  }
  return operation;
}

std::vector<OperationPtr> Ledger::recent() const {
  const std::scoped_lock lock(mutex_);
  return pending_;
}

std::vector<OperationPtr> Ledger::pending() {
  // Outside the lock: asking the device can block, and releasing a fence's tensors takes the GIL.
  std::vector<OperationPtr> finished = recent();
  // A failure on a stream stays until someone has acted on it.
  std::erase_if(finished, [&](const OperationPtr& operation) {
    return !operation->done() || (operation->onStream() && operation->error() && !broken());
  });
  std::ranges::sort(finished);

  const std::scoped_lock lock(mutex_);
  std::erase_if(pending_, [&](const OperationPtr& each) {
    return std::ranges::binary_search(finished, each);
  });
  // Keeps the cost of a call constant however many are in flight.
  sweepAt_ = 2 * pending_.size();
  return pending_;
}

bool Ledger::broken() const {
  const std::scoped_lock lock(mutex_);
  return !whyBroken_.empty();
}

void Ledger::throwIfBroken() const {
  if (broken()) {
    const std::scoped_lock failing(failing_);  // waits to hear who is missing
    std::rethrow_exception(backendError("this group can no longer be used: " + whyBroken_));
  }
}

bool Ledger::markBroken(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  const bool first = whyBroken_.empty();
  if (first) {
    whyBroken_ = reason;
  }
  return first;
}

void Ledger::failStreamsAndDisconnect(const std::string& reason) {
  // Operations on the host fail by themselves, once nothing touches their tensors any more.
  for (const OperationPtr& operation : recent()) {
    if (operation->onStream()) {
      operation->finish(backendError(operation->title() + " failed: " + reason));
    }
  }
  setup_.disconnect();
}

std::exception_ptr Ledger::fail(const Operation& operation, std::string cause) {
  const std::scoped_lock failing(failing_);
  const std::string failed = operation.title() + " failed";
  // A stream's error comes here once more, to learn who is missing.
  if (const std::string own = "adasum: " + failed + ": "; cause.starts_with(own)) {
    cause.erase(0, own.size());
  }
  if (markBroken(failed + ": " + cause)) {
    failStreamsAndDisconnect(cause);
    const std::string who = setup_.rollCall ? setup_.rollCall->afterFailure(operation) : "";
    const std::scoped_lock lock(mutex_);
    whyBroken_ = failed + ". " + who + "Cause: " + cause;
    if (operation.onStream()) {
      // Nobody may be waiting to be told, and the stream runs on.
      std::cerr << "adasum: " + whyBroken_ + "\n";
    }
  }
  const std::scoped_lock lock(mutex_);
  return backendError(whyBroken_.starts_with(failed) ? whyBroken_ : failed + ": " + whyBroken_);
}

void Ledger::abort(const std::string& reason) {
  const std::scoped_lock failing(failing_);
  if (markBroken(reason)) {
    failStreamsAndDisconnect(reason);
  }
}

void Ledger::close() {
  const std::scoped_lock failing(failing_);
  markBroken("it was destroyed");
  setup_.rollCall.reset();
  setup_.disconnect = nullptr;
}

}  // namespace adasum
