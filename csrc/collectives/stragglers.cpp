#include "collectives/stragglers.h"

#include <algorithm>
#include <functional>

namespace adasum {
namespace {

constexpr int64_t kShortestDelay = 5;
constexpr size_t kMostDelays = 1024;
// A straggler is last this often, and this many times as often as all other ranks together.
constexpr int64_t kFewestTimes = 12;
constexpr int64_t kMajority = 8;
// It costs so many milliseconds, and a tenth of the time.
constexpr int64_t kLeastCost = 1000;

}  // namespace

void Waits::merge(const Waits& other) {
  second = std::min({second, other.second, std::max(least, other.least)});
  lastRank = other.least < least ? other.lastRank : lastRank;
  least = std::min(least, other.least);
  elapsed = std::max(elapsed, other.elapsed);
}

bool Stragglers::add(const Waits& waits) {
  elapsed_ += waits.elapsed;
  expiresIn_ -= waits.elapsed;
  const int64_t delay = waits.second == Waits::kMost ? 0 : waits.second - waits.least;
  if (delay >= kShortestDelay) {
    delays_.push_back({waits.lastRank, delay});
    delayed_ += delay;
    if (declareIfStraggler(waits.lastRank)) {
      return true;
    }
  }
  if (expiresIn_ < 0) {
    straggler_ = {};
  }
  // A long healthy past must not hide a straggler that is new.
  if (50 * delayed_ < elapsed_ || delays_.size() == kMostDelays) {
    startAnew();
  }
  return false;
}

// Only delays of about its usual length count, so that neither a rare long pause, as for a
// checkpoint, nor many short ones decide.
bool Stragglers::declareIfStraggler(int rank) {
  std::vector<int64_t> own;
  for (const Delay& delay : delays_) {
    if (delay.rank == rank) {
      own.push_back(delay.length);
    }
  }
  if (std::ssize(own) < kFewestTimes) {
    return false;
  }
  std::ranges::nth_element(own, own.begin() + kFewestTimes - 1, std::greater());
  const int64_t usual = own[kFewestTimes - 1];
  int64_t lead = 0;
  int64_t cost = 0;
  int64_t cappedCost = 0;
  for (const Delay& delay : delays_) {
    if (2 * delay.length >= usual) {
      lead += delay.rank == rank ? 1 : -kMajority;
    }
    if (delay.rank == rank) {
      cost += delay.length;
      cappedCost += std::min(delay.length, 2 * usual);
    }
  }
  if (lead < 0 || cappedCost < kLeastCost || 10 * cappedCost < elapsed_) {
    return false;
  }
  straggler_ = {rank, static_cast<double>(cost) / 1000,
                static_cast<double>(std::max(elapsed_, cost)) / 1000};
  secondsLost_ += straggler_.waited;
  expiresIn_ = 2 * elapsed_;
  startAnew();
  return true;
}

void Stragglers::startAnew() {
  delays_.clear();
  delayed_ = elapsed_ = 0;
}

}  // namespace adasum
