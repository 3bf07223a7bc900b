#include "backend/engine/operation.h"

namespace adasum {
namespace {

using State = Operation::State;

// New ─┬─► Queued ──► Comparing ──► Running ─┬───────────────┐
//      ├─────────────────────────────────────┴─► OnStream ───┤
//      ├─► Posted ───────────────────────────────────────────┼─► Succeeded
//      └─────────────────────────────────────────────────────┘
//
// Each state that has begun may also lead to Failed.
bool mayFollow(State from, State to) {
  switch (to) {
    case State::New:
      return false;
    case State::Queued:
    case State::Posted:
      return from == State::New;
    case State::Comparing:
      return from == State::Queued;
    case State::Running:
      return from == State::Comparing;
    case State::OnStream:
      return from == State::New || from == State::Running;
    case State::Succeeded:
      return from != State::Queued && from != State::Comparing;
    case State::Failed:
      return from != State::New;
  }
  return false;
}

}  // namespace

void Operation::transition(State to, Failure* failure) {
  std::function<void()> action;
  {
    const std::scoped_lock lock(mutex_);
    if (hasEnded(state_)) {
      return;
    }
    TORCH_INTERNAL_ASSERT(mayFollow(state_, to) && (to == State::Failed) == (failure != nullptr));
    if (failure != nullptr) {
      failure_ = std::make_unique<Failure>(std::move(*failure));
    }
    if (hasEnded(to)) {
      action.swap(whenEnded_);
      if (recorded_ != 0) {
        using enum FlightRecorder::Outcome;
        FlightRecorder::ofProcess().end(recorded_, failure != nullptr ? Failed : Succeeded);
      }
    }
    state_ = to;
  }
  changed_.notify_all();
  if (action) {
    action();
  }
}

void Operation::begin(uint64_t sequence, State state) {
  sequence_ = sequence;
  started_ = Clock::now();
  moveTo(state);
}

void Operation::record(std::shared_ptr<const GroupLabel> group, std::chrono::milliseconds timeout) {
  recorded_ = FlightRecorder::ofProcess().add(
      {std::move(group), call_.name, sequence_, tensors_, started_, timeout});
}

void Operation::moveTo(State state) {
  transition(state, nullptr);
}

void Operation::fail(Failure failure) {
  transition(State::Failed, &failure);
}

void Operation::whenEnded(std::function<void()> action) {
  if (const std::scoped_lock lock(mutex_); !hasEnded(state_)) {
    whenEnded_.swap(action);
    return;
  }
  action();
}

OperationId Operation::id() const {
  return {call_.name, call_.collective() ? sequence_ : 0, call_.peer,
          call_.type == c10d::OpType::SEND};
}

State Operation::state() const {
  return state_;
}

const Failure* Operation::failure() const {
  return state_ == State::Failed ? failure_.get() : nullptr;
}

bool Operation::poll() {
  try {
    // NCCL can fail while the signatures are still being compared.
    const State state = state_;
    if (const auto placed = usesStream_ && !hasEnded(state) ? fence() : nullptr;
        placed && placed->reached() && state == State::OnStream) {
      moveTo(State::Succeeded);
      releaseTensors({});
    }
  } catch (...) {
    fail(failureOf(std::current_exception()));
  }
  return hasEnded(state_);
}

bool Operation::blockUntilOffHost(Clock::time_point deadline, InterruptCheck check) {
  const auto offHost = [&] { return state_ == State::OnStream || hasEnded(state_); };
  while (!offHost()) {
    if (std::unique_lock lock(mutex_);
        changed_.wait_until(lock, std::min(deadline, Clock::now() + kInterruptPeriod), offHost)) {
      break;
    }
    if (Clock::now() >= deadline) {
      return false;
    }
    check();
  }
  return true;
}

bool Operation::blockThread(Clock::time_point deadline, InterruptCheck check) {
  if (!blockUntilOffHost(deadline, check)) {
    return false;
  }
  for (auto begin = Clock::now(), checked = begin; !poll();) {
    const auto now = Clock::now();
    if (now >= deadline) {
      return false;
    }
    if (now >= checked + kInterruptPeriod) {
      checked = now;
      check();
    }
    pause(now - begin);
  }
  return true;
}

std::shared_ptr<const Fence> Operation::fence() const {
  const std::scoped_lock lock(mutex_);
  return fence_;
}

void Operation::placeFence(std::shared_ptr<const Fence> fence, std::shared_ptr<KeptTensors> kept) {
  const std::scoped_lock lock(mutex_);
  fence_ = std::move(fence);
  kept_ = std::move(kept);
}

bool Operation::hasReachedFence() const {
  stayOn(call_.device);
  const auto placed = fence();
  return placed && placed->reached();
}

void Operation::releaseTensors(std::optional<c10::Stream> waiting) {
  std::unique_lock lock(mutex_);
  if (kept_ && (!waiting || kept_->comeFrom(*waiting))) {
    const std::shared_ptr<KeptTensors> kept = std::move(kept_);
    lock.unlock();
    kept->release();
  }
}

void Operation::blockCurrentStream() {
  if (const auto placed = fence(); placed && state_ != State::Succeeded) {
    noteReliedOn();
    placed->blockCurrentStream();
    releaseTensors(currentStream(call_.device));
  }
}

}  // namespace adasum
