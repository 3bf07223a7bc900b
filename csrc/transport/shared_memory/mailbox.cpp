#include "transport/shared_memory/mailbox.h"

#include "common/peers.h"

#include "common/thread.h"

namespace adasum {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kLookPeriod = 1ms;
constexpr Clock::duration kInUseFor = 20ms;
// A helper hears neither Ctrl-C nor its group's failure.
constexpr Clock::duration kLongestHelp = 50ms;

}  // namespace

Mailbox::Mailbox(std::shared_ptr<SharedSegment> segment, Pipes pipes, CopyBytes copy)
    : segment_(std::move(segment)),
      letters_(*segment_, std::move(pipes), copy),
      thread_(startThread("adasum-mailbox", [this] { serve(); })) {}

void Mailbox::add(Letter letter) {
  auto owned = std::make_unique<Letter>(std::move(letter));
  Lock lock(mutex_);
  ++unfinished_;
  lastAdded_ = Clock::now();
  letters_.add(std::move(owned));
  const bool more = letters_.advance() && letters_.hasNews();
  if (cancelled_) {
    letters_.failAll({Failure::Kind::Disconnected});
  }
  const bool dormant = !looksIn_;
  reportEnded(lock);
  if (dormant && unfinished_ > 0) {
    wake_.notify_one();
  }
  if (more) {
    segment_->doorbell(segment_->localRank(), kMailLane).ring();
  }
}

void Mailbox::reportEnded(Lock& lock) {
  const std::vector<LetterPtr> ended = letters_.takeEnded();
  unfinished_ -= std::ssize(ended);
  lock.unlock();
  for (const LetterPtr& letter : ended) {
    letter->done(letter->message.peer, letter->error);
  }
}

bool Mailbox::advance() {
  Lock lock(mutex_);
  const bool moved = letters_.advance();
  reportEnded(lock);
  return moved;
}

void Mailbox::help(const std::function<bool()>& ended, int peer, Clock::time_point deadline) {
  ++helpers_;
  const auto step = [&] { return ended() || (letters_.hasNews() && advance()); };
  const auto lagging = [peer](int other) { return other == peer; };
  const auto until = std::min(deadline, Clock::now() + kLongestHelp);
  while (!ended() && Clock::now() < until &&
         (step() || segment_->cores().spinUntil(std::cref(step), lagging, /*background=*/false))) {
  }
  --helpers_;
  helped_ = true;
  if (!ended()) {
    wakeThread();
  }
}

void Mailbox::wakeThread() {
  {
    const std::scoped_lock lock(mutex_);
    calledFor_ = true;
  }
  wake_.notify_one();
  segment_->doorbell(segment_->localRank(), kMailLane).ring();
}

void Mailbox::serve() {
  Lock lock(mutex_);
  while (!stopping_) {
    looksIn_ = unfinished_ > 0 || Clock::now() < lastAdded_ + kInUseFor;
    if (!looksIn_) {
      wake_.wait(lock, [&] { return stopping_ || unfinished_ > 0; });
      continue;
    }
    wake_.wait_for(lock, kLookPeriod, [&] { return stopping_ || calledFor_; });
    const bool helped = helped_.exchange(false);
    if (std::exchange(calledFor_, false) || !helped) {
      lock.unlock();
      work();
      lock.lock();
    }
  }
}

void Mailbox::work() {
  const auto over = [&] { return unfinished_ == 0 || helpers_ > 0 || helped_ || stopping_; };
  const auto step = [&] { return over() || (letters_.hasNews() && advance()); };
  const auto anyone = [](int) { return true; };
  // Its caller may need the core, so it spins only in the middle of a message.
  for (bool moved = false; !over();) {
    if (advance() ||
        (moved && segment_->cores().spinUntil(std::cref(step), anyone, /*background=*/true))) {
      moved = true;
      continue;
    }
    bool came = false;
    segment_->doorbell(segment_->localRank(), kMailLane)
        .sleepUntil([&] { return came = came || over() || advance(); },
                    [&] {
                      failIfPeerIsLost();
                      return !over();
                    },
                    Doorbell::kRoom);
    moved = true;
  }
}

void Mailbox::failIfPeerIsLost() {
  Lock lock(mutex_);
  const auto failIf = [&](const auto& awaited, const Failure& failure) {
    while (letters_.advance()) {  // a peer may have done its part just before
    }
    if (awaited()) {
      letters_.failAll(failure);  // since that breaks the group
    }
  };
  for (int peer = 0; peer < segment_->localSize(); ++peer) {
    if (letters_.awaits(peer) && segment_->gone(peer)) {
      failIf([&] { return letters_.awaits(peer); }, {Failure::Kind::PeerLost, {peer}});
    }
  }
  const std::vector<int> peers = peersOf(segment_->localRank(), segment_->localSize());
  if (std::ranges::all_of(peers, [&](int peer) { return segment_->gone(peer); })) {
    failIf([&] { return letters_.awaitsAnyRank(); }, {Failure::Kind::PeerLost, peers});
  }
  reportEnded(lock);
}

void Mailbox::cancel() {
  Lock lock(mutex_);
  cancelled_ = true;
  while (letters_.advance()) {  // what has arrived still succeeds
  }
  letters_.failAll({Failure::Kind::Disconnected});
  lock.unlock();
  wakeThread();  // to report them, since that may wait for our caller
}

void Mailbox::join() {
  stopping_ = true;
  wakeThread();
  if (thread_.joinable()) {
    thread_.join();
  }
}

}  // namespace adasum
