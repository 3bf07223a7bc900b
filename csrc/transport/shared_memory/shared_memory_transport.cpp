#include "transport/shared_memory/shared_memory_transport.h"

#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/clock.h"

namespace adasum {
namespace {

// Small enough that the reader starts while the writer goes on, and that it stays in cache.
constexpr int64_t kStride = 64 << 10;

}  // namespace

// In a pipe, a message is its length and then its bytes. Each starts a cache line, because memcpy
// is far slower between addresses that are aligned differently.
struct SharedMemoryTransport::Transfer {
  Message message;
  int localPeer;
  bool outgoing;
  int64_t length = message.bytes;
  bool announced = false;
  int64_t done = 0;

  bool finished() const { return done == length; }
};

SharedMemoryTransport::SharedMemoryTransport(std::shared_ptr<SharedSegment> segment,
                                             std::vector<int> neighbours,
                                             std::shared_ptr<BackgroundTransport> remote)
    : Transport(remote->rank(), remote->size()),
      segment_(std::move(segment)),
      neighbours_(std::move(neighbours)),
      localRankOf_(size(), -1),
      remote_(std::move(remote)) {
  for (int localPeer = 0; localPeer < segment_->localSize(); ++localPeer) {
    localRankOf_.at(neighbours_.at(localPeer)) = localPeer;
  }
}

Transport::Traits SharedMemoryTransport::traits() const {
  return {.interruptible = segment_->localSize() == size() && memory_ == Memory::Allocated};
}

bool SharedMemoryTransport::hasMemory() {
  if (memory_ == Memory::NotYet) {
    const int allocator = segment_->allocateOnce();
    await([&] { return segment_->allocationEnded(); },
          [&](int localPeer) { return localPeer == allocator; });
    memory_ = segment_->layOut() ? Memory::Allocated : Memory::TooLittle;
  }
  return memory_ == Memory::Allocated;
}

void SharedMemoryTransport::exchange(Messages sends, Messages receives) {
  const bool shares = hasMemory();
  std::vector<Transfer> local;
  const auto split = [&](Messages messages, bool outgoing) {
    std::vector<Message> remote;
    for (const Message& message : messages) {
      if (const int localPeer = localRankOf_[message.peer]; shares && localPeer >= 0) {
        local.push_back({message, localPeer, outgoing});
      } else {
        remote.push_back(message);
      }
    }
    return remote;
  };
  const std::vector<Message> remoteSends = split(sends, true);
  const std::vector<Message> remoteReceives = split(receives, false);
  remote_->setWaitLimits(waitLimits());
  remote_->exchangeWhile(remoteSends, remoteReceives, [&] { pump(local); });
}

void SharedMemoryTransport::pump(std::vector<Transfer>& transfers) {
  std::vector<char> taken;
  while (!transfers.empty()) {
    // Only the first unfinished transfer of each pipe may move.
    taken.assign(2 * neighbours_.size(), 0);
    bool moved = false;
    for (Transfer& transfer : transfers) {
      if (std::exchange(taken[2 * transfer.localPeer + (transfer.outgoing ? 1 : 0)], 1) == 0) {
        moved = advance(transfer) || moved;
      }
    }
    std::erase_if(transfers, std::mem_fn(&Transfer::finished));
    if (!moved) {
      await(
          [&] {
            return std::ranges::any_of(transfers, [&](auto& each) { return room(each) > 0; });
          },
          [&](int localPeer) {
            return std::ranges::count(transfers, localPeer, &Transfer::localPeer) > 0;
          });
    }
  }
}

int64_t SharedMemoryTransport::room(const Transfer& transfer) const {
  const int own = segment_->localRank();
  const Pipe& pipe = transfer.outgoing ? segment_->pipe(own, transfer.localPeer)
                                       : segment_->pipe(transfer.localPeer, own);
  const int64_t filled = pipe.written - pipe.read;
  return transfer.outgoing ? segment_->pipeBytes() - filled : filled;
}

bool SharedMemoryTransport::advance(Transfer& transfer) {
  const int from = transfer.outgoing ? segment_->localRank() : transfer.localPeer;
  const int to = transfer.outgoing ? transfer.localPeer : segment_->localRank();
  Pipe& pipe = segment_->pipe(from, to);
  std::atomic<int64_t>& counter = transfer.outgoing ? pipe.written : pipe.read;
  const int64_t begin = counter;
  const int64_t end = begin + std::min(room(transfer), kStride);

  int64_t at = begin;
  const auto move = [&](void* own, int64_t most) {
    const int64_t offset = at % segment_->pipeBytes();
    void* shared = segment_->pipeData(from, to) + offset;
    const int64_t bytes = std::min({most, end - at, segment_->pipeBytes() - offset});
    std::memcpy(transfer.outgoing ? shared : own, transfer.outgoing ? own : shared, bytes);
    at += (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
    return bytes;
  };
  if (at < end && !std::exchange(transfer.announced, true)) {
    move(&transfer.length, sizeof(transfer.length));
    if (transfer.length > transfer.message.bytes) {
      throw std::runtime_error("a message from rank " + std::to_string(transfer.message.peer) +
                               " is longer than expected");
    }
  }
  while (at < end && !transfer.finished()) {
    transfer.done += move(transfer.message.data + transfer.done, transfer.length - transfer.done);
  }
  if (at > begin) {
    counter = at;
    segment_->wake(transfer.localPeer);
  }
  return at > begin;
}

std::byte* SharedMemoryTransport::bufferOf(int rank) {
  return localRankOf_[rank] >= 0 ? segment_->buffer(localRankOf_[rank]) : nullptr;
}

void SharedMemoryTransport::barrier(std::span<const int> ranks) {
  const int own = segment_->localRank();
  for (const int rank : ranks) {
    if (const int localPeer = localRankOf_[rank]; localPeer != own) {
      ++segment_->pipe(own, localPeer).barriers;
      segment_->wake(localPeer);
    }
  }
  const auto lagging = [&](int localPeer) {
    return localPeer != own &&
           segment_->pipe(localPeer, own).barriers < segment_->pipe(own, localPeer).barriers;
  };
  await(
      [&] {
        return std::ranges::none_of(ranks, [&](int rank) { return lagging(localRankOf_[rank]); });
      },
      lagging);
}

void SharedMemoryTransport::await(const std::function<bool()>& ready,
                                  const std::function<bool(int)>& lagging) {
  const auto begin = Clock::now();
  const auto check = [&] {
    const auto waited = Clock::now() - begin;
    waitLimits().allowInterrupt(waited);
    if (segment_->gone(segment_->localRank())) {
      throw Error({Failure::Kind::Disconnected});
    }
    for (int localPeer = 0; localPeer < segment_->localSize(); ++localPeer) {
      // A rank may have done its part just before it left, so that is looked at last.
      const bool gone = lagging(localPeer) && segment_->gone(localPeer);
      if ((gone || waited > waitLimits().timeout) && lagging(localPeer) && !ready()) {
        const std::vector who{neighbours_[localPeer]};
        throw Error(gone ? Failure{Failure::Kind::PeerLost, who}
                         : timedOut(waitLimits().timeout, who));
      }
    }
  };
  segment_->await(ready, check, waitLimits().background);
}

void SharedMemoryTransport::disconnect() {
  segment_->leave();
  remote_->disconnect();
}

bool SharedMemoryTransport::lost(int peer) {
  return localRankOf_[peer] >= 0 ? segment_->gone(localRankOf_[peer]) : remote_->lost(peer);
}

}  // namespace adasum
