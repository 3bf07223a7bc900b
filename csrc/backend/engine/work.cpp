// Waiting for a call. work_future.cpp has its future.
#include "backend/engine/work.h"

#include <c10/util/ScopeExit.h>

namespace adasum {

Work::Work(std::shared_ptr<GroupState> group, OperationPtr operation,
           c10::ArrayRef<at::Tensor> inputs, TensorList outputs)
    : c10d::Work(
          -1, operation->call().type,
          at::hasCallbacks() ? (std::string("adasum:") + operation->call().name).c_str() : nullptr,
          at::hasCallbacks() ? std::optional(inputs.vec()) : std::nullopt),
      group_(std::move(group)),
      operation_(std::move(operation)),
      outputs_(std::move(outputs)),
      sourceRank_(operation_->call().peer) {}

// c10d's own finish() would run the profiler's hooks under its lock.
void Work::endProfilerEvent() {
  if (const auto endEvent = std::exchange(recordFunctionEndCallback_, nullptr)) {
    endEvent();
  }
}

void Work::beginWaitPhase() {
  endProfilerEvent();
  phases_.emplace(operation_->call().name, Phases::ofThisThread()).enter("wait");
}

void Work::end(std::optional<Failure> failure) {
  endProfilerEvent();
  if (phases_) {
    phases_->enter(nullptr);
  }
  failure ? operation_->fail(std::move(*failure)) : operation_->moveTo(Operation::State::Succeeded);
  group_->forget(*operation_);
}

void Work::publishOnStream(const std::shared_ptr<Nccl>& nccl, std::shared_ptr<KeptTensors> kept) {
  endProfilerEvent();
  operation_->placeFence(std::make_shared<Fence>(currentStream(operation_->call().device), nccl),
                         std::move(kept));
  // Without tensors, as for a gather away from its root, a future would have no events.
  if (!outputs_->empty()) {
    future_ = completedFuture();
  }
}

void Work::help(Clock::time_point deadline) const {
  const auto ended = [this] { return hasEnded(operation_->state()); };
  if (const auto messenger = ended() ? nullptr : messenger_.lock()) {
    messenger->help(ended, operation_->call().peer, deadline);
  }
}

bool Work::isCompleted() {
  if (group_->inForkedChild()) {
    return true;
  }
  help(Clock::time_point::min());
  const bool ended = operation_->poll();
  if (ended) {
    noteEndSeen();
  }
  return ended;
}

bool Work::isSuccess() const {
  return !exception();
}

std::exception_ptr Work::exception() const {
  const auto error = group_->inForkedChild() || operation_->poll() ? knownError() : nullptr;
  if (error) {
    group_->noteErrorSeen(/*willBreak=*/operation_->usesStream());
  }
  return error;
}

std::exception_ptr Work::knownError() const {
  if (group_->inForkedChild() && !hasEnded(operation_->state())) {
    return backendError(forkedMessage());  // no thread of the child would ever end it
  }
  const Failure* failure = operation_->failure();
  return failure != nullptr ? exceptionFor(operation_->id(), *failure) : nullptr;
}

int Work::sourceRank() const {
  TORCH_CHECK(opType_ != c10d::OpType::SEND && sourceRank_ >= 0,
              "adasum: only a receive has a source rank, and one from any rank only once complete");
  return sourceRank_;
}

void Work::throwIfFailed() const {
  // Streams are failed before anyone knows who is missing.
  if (const Failure* failure = operation_->failure();
      failure != nullptr && operation_->usesStream() && !group_->inForkedChild()) {
    group_->failAndThrow(*operation_, *failure);
  }
  if (const std::exception_ptr error = knownError()) {
    group_->noteErrorSeen();
    std::rethrow_exception(error);
  }
}

Tensors Work::result() {
  TORCH_CHECK(operation_->usesStream() || group_->inForkedChild() || operation_->poll(),
              "adasum: ", titleOf(operation_->id()), " has no result yet; call wait() first");
  throwIfFailed();
  return *outputs_;
}

bool Work::blockThreadUntil(Clock::time_point deadline) {
  const InterruptibleScope scope;
  group_->noteWait();
  help(deadline);
  if (!hasEnded(operation_->state())) {
    const auto tell = [&](bool awaited) {
      if (const auto messenger = messenger_.lock()) {
        messenger->setAwaited(messageId_, awaited);
      }
    };
    tell(true);
    const auto stop = c10::make_scope_exit([&] { tell(false); });
    if (!operation_->blockThread(deadline)) {
      return false;
    }
  }
  noteEndSeen();
  return true;
}

// A call's own timeout starts only when it leaves the queue. But a rank that has not come to the
// call at the queue's head in that time has not come to this one either.
void Work::blockThreadWhileQueued() {
  using enum Operation::State;
  while (operation_->state() == Queued && queueTimeout_ < group_->timeout()) {
    const std::vector<OperationPtr> tracked = group_->tracked(/*collectivesOnly=*/true);
    const auto head = std::ranges::find_if(tracked, [](const OperationPtr& each) {
      const Operation::State state = each->state();
      return state == Queued || state == Comparing || state == Running;
    });
    if (!blockThreadUntil(Clock::now() + queueTimeout_) && head != tracked.end() &&
        *head != operation_ && (*head)->state() == Comparing) {
      group_->fail(*operation_, timedOut(queueTimeout_));
      return;
    }
  }
}

void Work::blockThread() {
  blockThreadWhileQueued();
  // Collectives on the host time out by themselves. A send or receive may be posted long ahead, so
  // as on Gloo, its time runs from the wait.
  if ((operation_->usesStream() || !operation_->call().collective()) &&
      !blockThreadUntil(Clock::now() + group_->timeout())) {
    group_->fail(*operation_, timedOut(group_->timeout()));
  }
  blockThreadUntil(Clock::time_point::max());
}

void Work::synchronize() {
  if (group_->inForkedChild()) {
    throwIfFailed();
    return;
  }
  if (!operation_->call().device.is_cpu()) {
    // Work that passes through the host has nothing on a stream to wait for.
    if (!operation_->usesStream()) {
      blockThread();
    } else {
      operation_->noteReliedOn(/*awaited=*/true);
    }
    throwIfFailed();
    operation_->blockCurrentStream();
  }
  c10d::Work::synchronize();
}

bool Work::wait(std::chrono::milliseconds timeout) {
  if (group_->inForkedChild()) {
    throwIfFailed();
  } else if (timeout != kNoTimeout) {
    if (!blockThreadUntil(Clock::now() + std::min(timeout, kCentury))) {
      std::rethrow_exception(backendError(waitExpiredMessage(operation_->id(), timeout)));
    }
  } else if (!operation_->usesStream() || group_->blockingWait()) {
    blockThread();
  }
  synchronize();
  throwIfFailed();
  return true;
}

void Work::blockCurrentStream() {
  wait(kNoTimeout);
}

uint64_t Work::getSequencenumber() const {
  return operation_->sequence();
}

WorkPtr endedWork(std::shared_ptr<GroupState> group, const Call& call) {
  const auto operation = std::make_shared<Operation>(call, /*usesStream=*/false);
  auto work = c10::make_intrusive<Work>(std::move(group), operation, Tensors{}, Tensors{});
  work->end();
  return work;
}

}  // namespace adasum
