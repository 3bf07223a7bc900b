#include "backend/monitor/lateness.h"

#include <iostream>
#include <utility>

#include "common/messages.h"

namespace adasum {
namespace {

uint32_t wholeMilliseconds(Clock::duration duration) {
  const int64_t count = std::chrono::floor<std::chrono::milliseconds>(duration).count();
  return static_cast<uint32_t>(std::clamp<int64_t>(count, 0, Waits::kMost - 1));
}

}  // namespace

void Lateness::noteAgreement(Clock::time_point called, const Arrival& arrival,
                             const Waits& everyones) {
  // A rank that is late for one of DDP's buckets is as late for the rest, which costs no more. So
  // a *round* of calls counts only its longest wait. We cannot see DDP wait for its futures, but
  // its next round starts with the same call.
  if (arrival.afterWait || arrival.signature == firstOfRound_) {
    firstOfRound_ = arrival.signature;
    longestOfRound_ = {};
  }
  const auto now = Clock::now();
  const auto waited = now - called;
  own_.least = wholeMilliseconds(waited - longestOfRound_);
  if (own_.least > 0 && arrival.deviceIsIdle && !arrival.deviceIsIdle()) {
    own_.least = 0;
  } else {
    longestOfRound_ = std::max(longestOfRound_, waited);
  }
  own_.elapsed = wholeMilliseconds(now - agreed_);
  // What was rounded off counts next time.
  agreed_ += std::chrono::floor<std::chrono::milliseconds>(now - agreed_);

  std::unique_lock lock(mutex_);
  if (stragglers_.add(everyones) && std::exchange(warns_, false)) {
    lock.unlock();
    const Straggler late = report().straggler;
    std::cerr << stragglerMessage(late.rank, late.waited, late.elapsed) + "\n";
  }
}

Lateness::Report Lateness::report() const {
  const std::scoped_lock lock(mutex_);
  Straggler straggler = stragglers_.straggler();
  straggler.rank = straggler.rank < 0 ? -1 : label_->globalRanks.at(straggler.rank);
  return {straggler, stragglers_.secondsLost()};
}

}  // namespace adasum
