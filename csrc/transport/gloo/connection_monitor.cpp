#include "transport/gloo/connection_monitor.h"

#include <c10/util/ScopeExit.h>

#include "common/failure.h"
#include "common/peers.h"
#include "common/thread.h"

namespace adasum {
namespace {

using namespace std::chrono_literals;

// Each question leaves a few bytes behind in Gloo, until the group ends.
constexpr Clock::duration kAskingPeriod = 1s;

Failure lossesOf(c10d::Backend& gloo, int awaited) {
  Failure failure{Failure::Kind::PeerLost, peersOf(gloo.getRank(), gloo.getSize())};
  const int peers = gloo.getSize() - 1;
  std::erase_if(failure.ranks, [&](int peer) { return !isConnectionLost(gloo, peer); });
  // Another wait may have closed them all already.
  if (std::ssize(failure.ranks) == peers && awaited >= 0) {
    failure.ranks = {awaited};
  }
  return failure;
}

}  // namespace

bool isConnectionLost(c10d::Backend& gloo, int peer) {
  // Posting on a closed connection throws.
  std::vector never{at::empty({1}, at::kByte)};
  try {
    gloo.recv(never, peer, kReservedTag + 1);
    return false;
  } catch (const std::exception&) {
    return true;
  }
}

void ConnectionMonitor::join() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  stop_.notify_one();
  if (thread_.joinable()) {
    thread_.join();
  }
}

bool ConnectionMonitor::wait(c10d::Work& work, int peer, Clock::time_point posted,
                             std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  if (!thread_.joinable()) {
    thread_ = startThread("adasum-monitor", [this] { run(); });
  }
  const bool isCutOff = cannotEnd(peer);
  const bool cancelled = cancelled_;
  const auto entry = waits_.insert(waits_.end(), {&work, peer, posted});
  lock.unlock();
  const auto leave = c10::make_scope_exit([&] {
    lock.lock();
    waits_.erase(entry);
  });
  // Now, since a wait that times out closes every connection.
  Failure cause =
      isCutOff && !cancelled ? lossesOf(gloo_, peer) : Failure{Failure::Kind::Disconnected};
  try {
    return work.wait(isCutOff ? 1ms : timeout);
  } catch (const std::runtime_error&) {
    if (!isCutOff) {
      throw;
    }
    throw Error(std::move(cause));
  }
}

bool ConnectionMonitor::cannotEnd(int peer) const {
  const bool allLost = !lostPeers_.empty() && std::ssize(lostPeers_) == gloo_.getSize() - 1;
  return cancelled_ || allLost || lostPeers_.contains(peer);
}

void ConnectionMonitor::cancel() {
  const std::scoped_lock lock(mutex_);
  cancelled_ = true;
  abortThoseThatCannotEnd();
}

void ConnectionMonitor::abortThoseThatCannotEnd() {
  for (const Wait& wait : waits_) {
    if (cannotEnd(wait.peer)) {
      wait.work->abort();
    }
  }
}

void ConnectionMonitor::run() {
  std::unique_lock lock(mutex_);
  while (!stop_.wait_for(lock, kAskingPeriod, [&] { return stopping_; })) {
    std::set<int> awaited;
    for (const Wait& wait : waits_) {
      if (Clock::now() > wait.posted + kAskingPeriod / 2) {
        awaited.insert(wait.peer);
      }
    }
    lock.unlock();
    const auto isLost = [&](int peer) { return isConnectionLost(gloo_, peer); };
    const bool awaitsAny = awaited.erase(-1) > 0;
    std::erase_if(awaited, std::not_fn(isLost));
    if (const auto peers = peersOf(gloo_.getRank(), gloo_.getSize());
        awaitsAny && std::ranges::all_of(peers, isLost)) {
      awaited.insert(peers.begin(), peers.end());
    }
    lock.lock();
    lostPeers_.merge(awaited);
    abortThoseThatCannotEnd();
  }
}

}  // namespace adasum
