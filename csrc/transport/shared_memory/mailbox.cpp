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

Mailbox::Mailbox(std::shared_ptr<SharedSegment> segment, CopyBytes copy)
    : segment_(std::move(segment)),
      matcher_(*segment_, copy),
      thread_(startThread("adasum-mailbox", [this] { serve(); })) {}

Messenger::Id Mailbox::post(TaggedMessage message) {
  auto owned = std::make_unique<Matcher::Entry>(Matcher::Entry{std::move(message)});
  Lock lock(mutex_);
  ++unfinished_;
  lastAdded_ = Clock::now();
  matcher_.add(std::move(owned));
  const bool more = matcher_.advance() && matcher_.hasNews();
  const bool dormant = !looksIn_;
  reportEnded(lock);
  if (dormant && unfinished_ > 0) {
    wake_.notify_one();
  }
  if (more) {
    segment_->doorbell(segment_->localRank(), kMailLane).ring();
  }
  return 0;
}

void Mailbox::reportEnded(Lock& lock) {
  const std::vector<Matcher::EntryPtr> ended = matcher_.takeEnded();
  unfinished_ -= std::ssize(ended);
  lock.unlock();
  for (const Matcher::EntryPtr& entry : ended) {
    entry->done(entry->message.peer, entry->error);
  }
}

bool Mailbox::advance() {
  Lock lock(mutex_);
  const bool moved = matcher_.advance();
  reportEnded(lock);
  return moved;
}

void Mailbox::help(const std::function<bool()>& ended, int peer, Clock::time_point deadline) {
  ++helpers_;
  const auto step = [&] { return ended() || (matcher_.hasNews() && advance()); };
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
  const auto step = [&] { return over() || (matcher_.hasNews() && advance()); };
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
    while (matcher_.advance()) {  // a peer may have done its part just before
    }
    if (awaited()) {
      matcher_.failAll(failure);  // since that breaks the group
    }
  };
  for (int peer = 0; peer < segment_->localSize(); ++peer) {
    if (matcher_.awaits(peer) && segment_->gone(peer)) {
      failIf([&] { return matcher_.awaits(peer); }, {Failure::Kind::PeerLost, {peer}});
    }
  }
  const std::vector<int> peers = peersOf(segment_->localRank(), segment_->localSize());
  if (std::ranges::all_of(peers, [&](int peer) { return segment_->gone(peer); })) {
    failIf([&] { return matcher_.awaitsAnyRank(); }, {Failure::Kind::PeerLost, peers});
  }
  reportEnded(lock);
}

void Mailbox::cancel() {
  Lock lock(mutex_);
  while (matcher_.advance()) {  // what has arrived still succeeds
  }
  matcher_.failAll({Failure::Kind::Disconnected});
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
