#include "backend/watch/watchdog.h"

#include <pthread.h>

#include <iostream>

namespace adasum {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kLongestSilence = 60s;
constexpr auto kProbePeriod = 3s;

}  // namespace

Watchdog::Watchdog(GroupState& group, RollCall rollCall, const Departures& departures, int rank,
                   Accelerator accelerator)
    : group_(group),
      rollCall_(std::move(rollCall)),
      departures_(departures),
      rank_(rank),
      accelerator_(std::move(accelerator)),
      thread_([this, stop = stop_.get_future()] { run(stop); }) {}

void Watchdog::run(const std::future<void>& stop) {
  pthread_setname_np(pthread_self(), "adasum-watchdog");
  const auto period = [&] { return std::clamp<Clock::duration>(group_.timeout() / 16, 10ms, 1s); };
  while (!group_.broken() && stop.wait_for(period()) == std::future_status::timeout) {
    bool sawCollective = false;
    for (const OperationPtr& operation : group_.tracked()) {
      try {
        inspect(*operation, sawCollective);
      } catch (const std::exception&) {  // the device has failed
        group_.fail(*operation, failureOf(std::current_exception()));
      }
    }
    if (const auto entering = group_.entering()) {
      policeEntering(*entering);
    }
  }
}

// A call that was foreseen to connect ends its own wait, and sooner. This is for the others.
void Watchdog::policeEntering(const GroupState::Entering& entering) {
  const auto waited = Clock::now() - entering.since;
  if (waited < kProbePeriod) {
    return;
  }
  const int peer = departures_.findLost(entering.call, entering.sequence);
  if (peer >= 0 || waited > group_.timeout() + kProbePeriod) {
    Operation stuck(entering.call, /*usesStream=*/true);
    stuck.begin(entering.sequence, Operation::State::OnStream);
    group_.fail(stuck,
                peer >= 0 ? Failure{Failure::Kind::PeerLost, {peer}} : timedOut(group_.timeout()));
  }
}

void Watchdog::inspect(Operation& operation, bool& sawCollective) {
  if (operation.usesStream()) {
    stayOn(operation.call().device);
    accelerator_.ignoreCaptures();
  }
  if (operation.poll()) {
    if (const Failure* failure = operation.failure();
        failure != nullptr && operation.usesStream()) {
      group_.fail(operation, *failure);
    }
    return;
  }
  if (operation.call().collective() && !std::exchange(sawCollective, true)) {
    reportStall(operation);
  }
  if (operation.usesStream()) {
    policeStream(operation);
  }
}

void Watchdog::reportStall(const Operation& oldest) {
  const auto waited = Clock::now() - oldest.started();
  const auto stall = std::min<Clock::duration>(group_.timeout() / 2, kLongestSilence);
  if (waited > stall / 4 && announced_ < oldest.sequence()) {
    announced_ = group_.sequence();
    rollCall_.announce(announced_);
  }
  if (waited > stall && warned_ < oldest.sequence()) {
    warned_ = announced_;
    std::cerr << stallMessage({rank_, oldest.id(), waited, group_.timeout(),
                               rollCall_.whoLacks(oldest.sequence())}) +
                     "\n";
  }
}

void Watchdog::policeStream(Operation& operation) {
  const auto now = Clock::now();
  if (now - operation.started() > group_.timeout()) {
    group_.fail(operation, timedOut(group_.timeout()));
  } else if (now - std::max(operation.started(), probed_) > kProbePeriod) {
    probed_ = now;
    // A peer that has finished the call may die while our side of it takes a moment more.
    if (const int peer = departures_.findLost(operation.call(), operation.sequence());
        peer >= 0 && !operation.blockThread(now + kProbePeriod)) {
      group_.fail(operation, {Failure::Kind::PeerLost, {peer}});
    }
  }
}

}  // namespace adasum
