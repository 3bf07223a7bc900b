#include "backend/engine/group_state.h"

#include <iostream>

#include "backend/engine/other_groups.h"

namespace adasum {
namespace {

// Whatever goes wrong in one step of a failure, the streams must be freed.
void loggingErrors(c10::function_ref<void()> step) {
  try {
    step();
  } catch (const std::exception& error) {
    LOG(ERROR) << "adasum: while handling a failure: " << error.what();
  }
}

}  // namespace

GroupState::CallScope::CallScope(GroupState& state, bool takeTurn)
    : state_(state), hasTurn_(takeTurn) {
  const auto unusable = [&] { return state.broken() || state.closed_; };
  const auto mayGoOn = [&] { return !takeTurn || !state.turnTaken_ || unusable(); };
  std::unique_lock lock(state.mutex_);
  while (!mayGoOn() && !state.changed_.wait_for(lock, kInterruptPeriod, mayGoOn)) {
    lock.unlock();
    interruptWait();
    lock.lock();
  }
  if (unusable()) {
    lock.unlock();
    state.throwIfUnusable();
  }
  ++state.openScopes_;
  state.turnTaken_ = state.turnTaken_ || takeTurn;
}

GroupState::CallScope::~CallScope() {
  const std::scoped_lock lock(state_.mutex_);
  --state_.openScopes_;
  state_.turnTaken_ = state_.turnTaken_ && !hasTurn_;
  state_.changed_.notify_all();
}

void GroupState::CallScope::passTurn() {
  if (std::exchange(hasTurn_, false)) {
    const std::scoped_lock lock(state_.mutex_);
    state_.turnTaken_ = false;
    state_.changed_.notify_all();
  }
}

GroupState::GroupState(GroupLabel label, std::chrono::milliseconds timeout, bool blockingWait,
                       OnFailure onFailure)
    : label_(std::make_shared<const GroupLabel>(std::move(label))),
      blockingWait_(blockingWait),
      timeout_(timeout),
      onFailure_(std::make_shared<OnFailure>(std::move(onFailure))) {
  FlightRecorder::ofProcess();  // which throws if its setting is wrong
}

void GroupState::open(const OperationPtr& operation, Operation::State state) {
  // Only the thread that has the turn opens a collective.
  operation->begin(operation->call().collective() ? ++sequence_ : sequence_.load(), state);
  if (operation->call().collective()) {
    operation->record(label_, timeout_);
  }
  std::unique_lock lock(mutex_);
  tracked_.emplace(Key{operation->started(), operation.get()}, operation);
  if (operation->call().device.is_cpu() && !operation->usesStream()) {
    return;
  }
  const std::optional<Failure> missed = broken() ? std::optional(failure_) : std::nullopt;
  const bool poll = tracked_.size() > pollAt_;
  lock.unlock();
  if (auto elsewhere = otherGroups::whyNewCallFails()) {
    throw Error(std::move(*elsewhere));
  }
  if (!operation->usesStream()) {
    return;
  }
  if (missed) {
    operation->fail(*missed);
  } else if (poll) {
    pollStreams();
  }
}

void GroupState::forget(const Operation& operation) {
  decltype(tracked_)::node_type forgotten;  // it may release tensors, so after the lock
  const std::scoped_lock lock(mutex_);
  forgotten = tracked_.extract({operation.started(), &operation});
}

std::vector<OperationPtr> GroupState::tracked(bool collectivesOnly) const {
  std::vector<OperationPtr> operations;
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, operation] : tracked_) {
    if (!collectivesOnly || operation->call().collective()) {
      operations.push_back(operation);
    }
  }
  return operations;
}

void GroupState::pollStreams() {
  for (const OperationPtr& operation : tracked()) {
    if (operation->usesStream() && operation->poll() &&
        (operation->failure() == nullptr || broken())) {
      forget(*operation);
    }
  }
  const std::scoped_lock lock(mutex_);
  pollAt_ = 2 * tracked_.size();  // keeps the cost of a call constant however many are in flight
}

Failure GroupState::firstFailure() const {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !isFailing(); });
  return failure_;
}

void GroupState::throwIfUnusable() const {
  if (broken() || closed_) {
    const Failure first = firstFailure();
    noteErrorSeen();
    std::rethrow_exception(backendError(refusalMessage(first)));
  }
}

void GroupState::confirmCalls() {
  const InterruptibleScope scope;
  for (const OperationPtr& operation : tracked()) {
    if (!operation->reliedOn()) {
      continue;
    }
    if (!operation->blockThread(Clock::now() + timeout())) {
      fail(*operation, timedOut(timeout()));
    } else if (const Failure* failure = operation->failure()) {
      fail(*operation, *failure);
    } else {
      forget(*operation);
    }
  }
  // An abort ends kernels too, but the group is marked before it.
  if (broken()) {
    firstFailure();  // waits until the operations have been looked at
    if (cutOffReliedOnCall_) {
      throwIfUnusable();
    }
  }
}

Failure GroupState::fail(const Operation& operation, Failure cause) {
  const std::exception_ptr original = std::exchange(cause.original, nullptr);
  failUnlessBroken(operation, std::move(cause));
  Failure first = firstFailure();
  first.original = original;
  return first;
}

void GroupState::failAndThrow(const Operation& operation, Failure cause) {
  const Failure first = fail(operation, std::move(cause));
  noteErrorSeen();
  std::rethrow_exception(exceptionFor(operation.id(), first));
}

void GroupState::waitUntilPeersAreTold() const {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return health_ != Health::Telling; });
}

void GroupState::noteErrorSeen(bool willBreak) const {
  if (auto never = kNever; (willBreak || broken()) && !inForkedChild()) {
    const std::scoped_lock lock(mutex_);
    (broken() ? failure_.seenAt : seenAt_)->compare_exchange_strong(never, Clock::now());
  }
}

void GroupState::failUnlessBroken(const Operation& operation, Failure cause) {
  cause.operation = operation.id();
  cause.sizesMayDiffer = operation.usesStream() && !operation.call().collective();
  // After Ctrl-C, the user wants the prompt back.
  const bool ask = cause.kind != Failure::Kind::Interrupted;
  breakWith(std::move(cause), ask ? &operation : nullptr);
}

void GroupState::abort(Failure::Kind reason) {
  breakWith({reason}, nullptr);
  firstFailure();  // waits for another thread's
}

void GroupState::breakWith(Failure failure, const Operation* operation) {
  failure.breaksGroup = true;
  failure.globalRanks = label_->globalRanks;
  if (!failure.seenAt) {
    failure.seenAt = seenAt_;
  }
  std::unique_lock lock(mutex_);
  if (broken() || !onFailure_) {
    return;
  }
  const OnFailure& onFailure = *onFailure_;  // release() waits for us
  failure_ = failure;
  health_ = Health::Telling;
  lock.unlock();
  changed_.notify_all();

  const std::vector<OperationPtr> reliedOn = failOnStreams(failure);
  cutOffReliedOnCall_ = !reliedOn.empty();
  loggingErrors([&] {
    const bool asks = operation != nullptr && onFailure.diagnose;
    const auto suspects = asks ? onFailure.suspect(*operation, failure) : std::vector<int>();
    onFailure.disconnect();
    failure.diagnosis = asks ? onFailure.diagnose(*operation, failure, suspects) : Diagnosis{};
  });
  if (operation != nullptr && operation->usesStream()) {
    // Nobody may be waiting to be told, and the stream runs on.
    std::cerr << failureMessage(operation->id(), failure) + "\n";
  }
  moveTo(Health::Freeing, failure);
  loggingErrors([&] { otherGroups::spread(weak_from_this(), failure, reliedOn); });
  onFailure.freeStreams();
  moveTo(Health::Broken, failure);
}

void GroupState::moveTo(Health health, const Failure& failure) {
  const std::scoped_lock lock(mutex_);
  failure_ = failure;
  health_ = health;
  changed_.notify_all();
}

// Operations on the host fail by themselves, once nothing touches their tensors any more.
std::vector<OperationPtr> GroupState::failOnStreams(const Failure& failure) {
  std::vector<OperationPtr> reliedOn;
  for (const OperationPtr& each : tracked()) {
    if (each->usesStream()) {
      each->fail(failure);
    }
    // In this order, whoever relies on it later sees its failure.
    if (each->reliedOn() && each->state() != Operation::State::Succeeded) {
      reliedOn.push_back(each);
    }
  }
  return reliedOn;
}

bool GroupState::close(Failure::Kind reason) {
  const std::scoped_lock lock(mutex_);
  if (closed_) {
    return false;
  }
  if (!broken()) {
    failure_ = {reason};
  }
  closed_ = true;
  changed_.notify_all();
  return true;
}

void GroupState::waitForCallScopes() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return openScopes_ == 0; });
}

void GroupState::release() {
  // These go after the lock.
  std::shared_ptr<const OnFailure> onFailure;
  decltype(tracked_) tracked;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !isFailing(); });
  onFailure.swap(onFailure_);
  tracked.swap(tracked_);
}

bool GroupState::insideCallback() const {
  return collectiveCallbacks.runsThisThread() || messageCallbacks.runsThisThread();
}

}  // namespace adasum
