#include "transport/shared_memory/cores.h"

#include <sched.h>

#include <bit>

namespace adasum {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kRecountPeriod = 100ms;
// Longer than ranks in step ever wait for each other.
constexpr Clock::duration kLongestSpin = 1ms;
// A longer one would only take time from the backward pass.
constexpr Clock::duration kLongestBackgroundSpin = 100us;
// About what it takes to wake a peer. With less, two ranks would keep waking each other.
constexpr Clock::duration kShortestSpin = 50us;
// Before the first look at where the peers run.
constexpr Clock::duration kGlance = 2us;

// A spin that ends in sleep was wasted: the peer is late, or has lost its core. Spins are long only
// while a thread has wasted less than a small share of its time.
class Allowance {
 public:
  Clock::duration left(Clock::time_point now) {
    left_ = std::min(left_ + (now - updated_) / kShare, 2 * kLongestSpin);
    updated_ = now;
    return std::max(left_, kShortestSpin);
  }
  void waste(Clock::duration spun) { left_ = std::max(left_ - spun, Clock::duration()); }

 private:
  static constexpr int kShare = 32;

  Clock::duration left_{};
  Clock::time_point updated_;
};

// Allows something at once if it is rare, and ever less often while it keeps being needed.
class Backoff {
 public:
  bool allows(Clock::time_point now) {
    if (now < last_ + pause_) {
      return false;
    }
    pause_ = now < last_ + 2 * pause_ ? std::min(2 * pause_, kLongestPause) : kShortestPause;
    last_ = now;
    return true;
  }

 private:
  static constexpr Clock::duration kShortestPause = 4ms;
  static constexpr Clock::duration kLongestPause = 1s;

  Clock::duration pause_{};
  Clock::time_point last_;
};

void storeIfChanged(auto& shared, auto value) {
  if (shared != value) {  // or each call would take the cache line from its readers
    shared = value;
  }
}

}  // namespace

Cores::Cores(std::span<Report> reports, int localRank, double quota)
    : reports_(reports), localRank_(localRank), quota_(quota) {
  count();
}

// The cores that any rank may run on, shared out evenly, as far as this thread may use them.
int Cores::count() {
  std::array<uint64_t, std::tuple_size_v<decltype(Report::affinity)>> own{};
  if (sched_getaffinity(0, sizeof(own), reinterpret_cast<cpu_set_t*>(own.data())) != 0) {
    own.fill(~uint64_t{0});  // the machine has even more
  }
  int ofAll = 0;
  int ofThisThread = 0;
  for (size_t word = 0; word < own.size(); ++word) {
    storeIfChanged(report().affinity[word], own[word]);
    uint64_t any = 0;
    for (const Report& each : reports_) {
      any |= each.affinity[word];
    }
    ofAll += std::popcount(any);
    ofThisThread += std::popcount(own[word]);
  }
  const auto usable = static_cast<int>(std::min<double>(ofAll, quota_));
  return std::min(usable / static_cast<int>(reports_.size()), ofThisThread);
}

int Cores::perRank(Clock::time_point now) {
  if (now - counted_.load() > kRecountPeriod) {
    perRank_ = count();
    counted_ = now;
  }
  return perRank_;
}

int Cores::takeThreads(int threads) {
  // OpenMP wakes all of them or none, and they spin afterwards.
  const int taken = threads > 1 && threads <= perRank(Clock::now()) ? threads : 1;
  storeIfChanged(report().threads, taken);
  storeIfChanged(report().core, sched_getcpu() + 1);
  return taken;
}

bool Cores::sharesCoreWith(const std::function<bool(int)>& lagging) const {
  for (int peer = 0; peer < std::ssize(reports_); ++peer) {
    if (peer != localRank_ && reports_[peer].core == report().core && lagging(peer)) {
      return true;
    }
  }
  return false;
}

// In a virtual machine, Linux wakes a sleeper on its waker's core even if another is idle. The two
// then take turns for good, since the core never looks overloaded.
bool Cores::moveToAnotherCore() const {
  cpu_set_t usual;
  if (sched_getaffinity(0, sizeof(usual), &usual) != 0) {
    return false;
  }
  cpu_set_t others = usual;
  for (const Report& each : reports_) {
    CPU_CLR(each.core - 1, &others);
  }
  if (sched_setaffinity(0, sizeof(others), &others) != 0) {
    return false;
  }
  sched_setaffinity(0, sizeof(usual), &usual);
  report().core = sched_getcpu() + 1;
  return true;
}

// Yielding instead would give a whole time slice away to any busy thread, such as autograd's.
bool Cores::spinUntil(const std::function<bool()>& ready, const std::function<bool(int)>& lagging,
                      bool background) {
  thread_local Allowance allowance;
  thread_local Backoff moves;
  const auto begin = Clock::now();
  const auto spinFor = [&](Clock::duration most) {
    while (!ready()) {
      if (Clock::now() - begin > most) {
        return false;
      }
    }
    return true;
  };
  storeIfChanged(report().core, sched_getcpu() + 1);
  if (perRank(begin) == 0) {
    return false;
  }
  if (spinFor(kGlance)) {
    return true;
  }
  if (sharesCoreWith(lagging) && (background || !moves.allows(begin) || !moveToAnotherCore())) {
    return false;
  }
  const auto most =
      std::min(allowance.left(begin), background ? kLongestBackgroundSpin : kLongestSpin);
  if (spinFor(most)) {
    return true;
  }
  allowance.waste(most);
  return false;
}

}  // namespace adasum
