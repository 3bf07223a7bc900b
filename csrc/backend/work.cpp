#include "backend/work.h"

namespace adasum {

namespace {

thread_local const Ledger* completing = nullptr;

}  // namespace

bool insideCallbackOf(const Ledger& ledger) {
  return completing == &ledger;
}

FuturePtr makeFuture(c10::Device device) {
  return c10::make_intrusive<c10::ivalue::Future>(
      c10::ListType::ofTensors(),
      device.is_cpu() ? std::vector<c10::Device>{} : std::vector{device});
}

Work::Work(std::shared_ptr<Ledger> ledger, OperationPtr operation, const Tensors& inputs,
           Tensors outputs)
    : c10d::Work(-1, operation->call().type,
                 (std::string("adasum:") + operation->call().name).c_str(),
                 at::hasCallbacks() ? std::optional(inputs) : std::nullopt),
      ledger_(std::move(ledger)),
      operation_(std::move(operation)),
      outputs_(std::move(outputs)),
      future_(makeFuture(operation_->call().device)),
      sourceRank_(operation_->call().peer) {}

void Work::complete(const std::exception_ptr& error) {
  finish();  // ends the profiler's event
  operation_->finish(error);
  const Ledger* outer = std::exchange(completing, ledger_.get());
  if (error) {
    future_->setError(error);
  } else {
    future_->markCompleted(outputs_);
  }
  completing = outer;
}

void Work::publishOnStream(const WorkPtr& native) {
  finish();
  operation_->fence().place(native);
  if (native) {
    // A batch's future has no tensors, and so no events.
    future_ = native->getFuture();
    if (future_ && future_->storages().empty()) {
      future_.reset();
    }
  } else {
    future_->markCompleted(outputs_);
  }
}

bool Work::isCompleted() {
  return operation_->done();
}

bool Work::isSuccess() const {
  return !exception();
}

std::exception_ptr Work::exception() const {
  return operation_->done() ? operation_->error() : nullptr;
}

int Work::sourceRank() const {
  TORCH_CHECK(opType_ != c10d::OpType::SEND && sourceRank_ >= 0,
              "adasum: only a receive has a source rank, and one from any rank only once complete");
  return sourceRank_;
}

void Work::throwIfFailed() const {
  if (const auto error = operation_->error()) {
    // Streams are failed before anyone knows who is missing.
    std::rethrow_exception(operation_->onStream() ? ledger_->fail(*operation_, causeOf(error))
                                                  : error);
  }
}

Tensors Work::result() {
  TORCH_CHECK(operation_->onStream() || operation_->done(), "adasum: ", operation_->title(),
              " has no result yet; call wait() first");
  throwIfFailed();
  return outputs_;
}

void Work::blockThread() {
  // Collectives on the host time out by themselves. A send or receive may be posted long ahead, so
  // as on Gloo, its time runs from the wait.
  if ((operation_->onStream() || !operation_->call().collective()) &&
      !operation_->blockThread(Clock::now() + ledger_->timeout())) {
    ledger_->fail(*operation_, timedOutAfter(ledger_->timeout()));
  }
  operation_->blockThread();
}

void Work::synchronize() {
  if (!operation_->call().device.is_cpu()) {
    // Work that passes through the host has nothing on a stream to wait for.
    if (!operation_->onStream()) {
      blockThread();
    }
    throwIfFailed();
    operation_->blockCurrentStream();
  }
  c10d::Work::synchronize();
}

bool Work::wait(std::chrono::milliseconds timeout) {
  if (timeout != kNoTimeout) {
    if (!operation_->blockThread(Clock::now() + std::min(timeout, kCentury))) {
      std::rethrow_exception(backendError(
          c10::str(operation_->title(), " did not finish within the ", timeout.count(),
                   " ms given to wait(). It goes on, and you may wait for it again.")));
    }
  } else if (!operation_->onStream() || ledger_->blockingWait()) {
    blockThread();
  }
  synchronize();
  throwIfFailed();
  return true;
}

void Work::blockCurrentStream() {
  wait(kNoTimeout);
}

FuturePtr Work::getFuture() {
  // Whoever has seen the work complete must find its future so too.
  if (!operation_->onStream() && operation_->done()) {
    future_->wait();
  }
  if (const auto error = operation_->error()) {
    auto failed = makeFuture(operation_->call().device);
    failed->setError(error);
    return failed;
  }
  if (!future_) {
    // The current stream stands in for NCCL's own.
    auto ordered = makeFuture(operation_->call().device);
    operation_->blockCurrentStream();
    ordered->markCompleted(outputs_);
    return ordered;
  }
  return future_;
}

uint64_t Work::getSequencenumber() const {
  return operation_->sequence();
}

}  // namespace adasum
