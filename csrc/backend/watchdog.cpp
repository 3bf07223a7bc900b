#include "backend/watchdog.h"

#include <pthread.h>

#include <iostream>

namespace adasum {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kLongestSilence = 60s;
constexpr auto kProbePeriod = 3s;

double secondsIn(Clock::duration duration) {
  return std::round(duration / 100.0ms) / 10;
}

}  // namespace

Watchdog::Watchdog(std::shared_ptr<Ledger> ledger, RollCall rollCall, Transport& transport,
                   Accelerator accelerator)
    : ledger_(std::move(ledger)),
      rollCall_(std::move(rollCall)),
      transport_(transport),
      accelerator_(std::move(accelerator)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void Watchdog::run(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "adasum-watchdog");
  std::mutex mutex;
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex);
  while (!ledger_->broken()) {
    const auto period = std::clamp<Clock::duration>(ledger_->timeout() / 16, 10ms, 1s);
    if (stopped.wait_for(lock, stop, period, [&] { return stop.stop_requested(); })) {
      return;
    }
    try {
      inspect();
    } catch (const std::exception& error) {
      ledger_->abort("the device failed: " + causeOf(error));
    }
  }
}

void Watchdog::inspect() {
  bool oldest = true;
  for (const OperationPtr& operation : ledger_->recent()) {
    if (operation->onStream()) {
      stayOn(operation->call().device);
      accelerator_.ignoreCaptures();
    }
    if (operation->done()) {
      if (const auto error = operation->error(); error && operation->onStream()) {
        ledger_->fail(*operation, causeOf(error));
      }
      continue;
    }
    if (operation->call().collective() && std::exchange(oldest, false)) {
      reportStall(*operation);
    }
    if (operation->onStream()) {
      policeStream(*operation);
    }
  }
}

void Watchdog::reportStall(const Operation& oldest) {
  const auto waited = Clock::now() - oldest.started();
  const auto stall = std::min<Clock::duration>(ledger_->timeout() / 2, kLongestSilence);
  if (waited > stall / 4 && announced_ < oldest.sequence()) {
    announced_ = ledger_->sequence();
    rollCall_.announce(announced_);
  }
  if (waited > stall && warned_ < oldest.sequence()) {
    warned_ = announced_;
    std::cerr << c10::str("adasum: rank ", transport_.rank(), " has waited ", secondsIn(waited),
                          " s in ", oldest.title(), ". ", rollCall_.whoLacks(oldest.sequence()),
                          "The group's timeout is ", secondsIn(ledger_->timeout()), " s.\n");
  }
}

void Watchdog::policeStream(Operation& operation) {
  const auto now = Clock::now();
  std::string cause;
  if (now - operation.started() > ledger_->timeout()) {
    cause = timedOutAfter(ledger_->timeout());
  } else if (now - std::max(operation.started(), probed_) > kProbePeriod) {
    probed_ = now;
    // A peer that has finished the call may leave while our side of it takes a moment more.
    if (const int peer = findLostPeer(operation.call());
        peer >= 0 && !operation.blockThread(now + kProbePeriod)) {
      cause = c10::str("rank ", peer, " has died or disconnected");
    }
  }
  if (!cause.empty() && !ledger_->broken()) {
    ledger_->fail(operation, cause);
  }
}

// Rank 0 watches everyone and everyone watches rank 0, which disconnects when it finds a loss.
int Watchdog::findLostPeer(const Call& call) {
  const int first = call.collective() ? 0 : call.peer;
  const int last = call.collective() && transport_.rank() == 0 ? transport_.size() - 1 : first;
  for (int peer = std::max(first, 0); peer <= last; ++peer) {
    if (peer != transport_.rank() && transport_.lost(peer)) {
      return peer;
    }
  }
  return -1;
}

}  // namespace adasum
