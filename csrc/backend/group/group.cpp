#include "backend/group/group.h"

#include "backend/engine/other_groups.h"
#include "transport/abandon.h"

namespace adasum {

namespace {

// Enough for calls whose peers are there.
constexpr std::chrono::milliseconds kGraceAfterCtrlC{1000};

// A receive that nobody has waited for may never get a message.
bool isDrained(const Call& call) {
  return call.collective() || call.type == c10d::OpType::SEND;
}

}  // namespace

Group::Group(Membership membership)
    : gloo_(std::move(membership.gloo)),
      transport_(std::move(membership.transport)),
      split_(std::move(membership.split)),
      status_(membership.store, rank(), size()),
      detector_(transport_, status_),
      state_(std::make_shared<GroupState>(std::move(membership.label), membership.timeout,
                                          membership.blockingWait,
                                          onFailure(membership.namesMissing))),
      engine_(std::make_shared<Engine>(
          state_, transport_, Schedule(membership.algorithm, rank(), membership.nodeOfRank),
          std::bind_front(&FailureDetector::whyStuck, &detector_), membership.watchdog)),
      devices_(membership.accelerator, std::move(membership.nccl), membership.store,
               membership.nodeOfRank, transport_),
      messages_(*engine_, transport_) {
  otherGroups::add(state_);
  if (membership.watchdog) {
    watchdog_.emplace(*state_, status_, detector_, rank(), membership.accelerator);
  }
}

GroupState::OnFailure Group::onFailure(bool namesMissing) {
  GroupState::OnFailure actions;
  actions.disconnect = [this] {
    transport_->disconnect();
    messages_.cancel();
  };
  actions.freeStreams = [this] {
    if (const auto nccl = devices_.nccl()) {
      nccl->abort();
    }
  };
  if (namesMissing) {
    actions.suspect = std::bind_front(&FailureDetector::suspects, &detector_);
    actions.diagnose = std::bind_front(&RankStatus::diagnose, &status_);
  }
  return actions;
}

void Group::setTimeout(std::chrono::milliseconds timeout) {
  state_->setTimeout(timeout);
  if (gloo_) {
    gloo_->setTimeout(timeout);
  }
}

WorkPtr Group::attempt(const Call& call, c10::function_ref<WorkPtr()> make) {
  try {
    return make();
  } catch (...) {
    if (call.collective()) {
      engine_->countSkipped();
      if (call.device.is_cuda() && devices_.usesNccl() && !state_->broken() && !state_->closed()) {
        doubtOrder();
      }
    }
    throw;
  }
}

void Group::doubtOrder() {
  engine_->doubtOrder();
  detector_.publishRefusal(state_->sequence() + 1);
}

void Group::drain(Clock::time_point deadline) {
  for (const OperationPtr& operation : state_->tracked()) {
    if (isDrained(operation->call()) && !operation->blockThread(deadline)) {
      return;
    }
  }
  state_->pollStreams();
}

void Group::waitUntilQuiet(Clock::time_point deadline) {
  // Callbacks may make further calls.
  for (bool quiet = false; !quiet && Clock::now() < deadline; interruptWait()) {
    quiet = state_->collectiveCallbacks.idle() && state_->messageCallbacks.idle();
    drain(deadline);
    state_->collectiveCallbacks.waitUntilIdle(kInterruptPeriod);
    state_->messageCallbacks.waitUntilIdle(kInterruptPeriod);
  }
}

// Whether the user has pressed Ctrl-C on a call that drain() would still wait for.
bool Group::hasInterruptedCalls() const {
  for (const OperationPtr& operation : state_->tracked()) {
    if (isDrained(operation->call()) && !operation->poll()) {
      return operation->started() < lastInterrupt() || unwinding() == Unwinding::CtrlC;
    }
  }
  return false;
}

void Group::close(std::chrono::milliseconds grace, Failure::Kind reason) {
  try {
    if (grace > kGraceAfterCtrlC && hasInterruptedCalls()) {
      drain(Clock::now() + kGraceAfterCtrlC);
      grace = hasInterruptedCalls() ? std::chrono::milliseconds() : grace;
    }
    waitUntilQuiet(Clock::now() + grace);
  } catch (...) {
    tearDown({}, reason);
    throw;
  }
  tearDown(grace, reason);
}

void Group::tearDown(std::chrono::milliseconds grace, Failure::Kind reason) {
  if (!state_->close(reason)) {
    return;
  }
  const auto abortUnfinished = [&] {
    // A failure on a stream that nobody has acted on counts too.
    if (std::ranges::any_of(state_->tracked(), [](const OperationPtr& operation) {
          return !operation->poll() || (operation->usesStream() && operation->failure() != nullptr);
        })) {
      state_->abort(reason == Failure::Kind::Destroyed ? Failure::Kind::DestroyedUnfinished
                                                       : reason);
    }
  };
  abortUnfinished();
  state_->waitForCallScopes();
  abortUnfinished();  // calls that were being submitted meanwhile
  for (const OperationPtr& operation : state_->tracked()) {
    operation->blockThread(Clock::time_point::max(), [] {});
  }

  watchdog_.reset();
  engine_->join();
  messages_.join();
  state_->release();
  state_->collectiveCallbacks.join();
  state_->messageCallbacks.join();
  if (state_->broken() && !transport_->traits().releasesOnFailure) {
    abandon(engine_);  // with its scratch memory
  }
  // After an exception, or when members change, not all ranks are about to end too. NCCL must not
  // wait for them.
  const bool healthy = devices_.nccl() && !state_->broken() && reason != Failure::Kind::Replaced;
  const bool isClean = healthy && unwinding() == Unwinding::No;
  if (healthy) {
    status_.publishExit({state_->sequence(), isClean});
  }
  devices_.shutdown(state_->broken(), isClean ? grace : std::chrono::milliseconds());
}

}  // namespace adasum
