#include "transport/shared_memory_transport.h"

#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

#include "transport/pause.h"

namespace adasum {
namespace {

// Small enough that the reader starts while the writer goes on, and that it stays in cache.
constexpr int64_t kStride = 64 << 10;

}  // namespace

// In a pipe, a message is its length and then its bytes. Each starts a cache line, because memcpy
// is far slower between addresses that are aligned differently.
struct SharedMemoryTransport::Transfer {
  Message message;
  int seat;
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
      seatOfRank_(size(), -1),
      remote_(std::move(remote)) {
  for (int seat = 0; seat < segment_->seats(); ++seat) {
    seatOfRank_.at(neighbours_.at(seat)) = seat;
  }
}

void SharedMemoryTransport::exchange(Messages sends, Messages receives) {
  std::vector<Transfer> local;
  const auto split = [&](Messages messages, bool outgoing) {
    std::vector<Message> remote;
    for (const Message& message : messages) {
      if (const int seat = seatOfRank_[message.peer]; seat >= 0) {
        local.push_back({message, seat, outgoing});
      } else {
        remote.push_back(message);
      }
    }
    return remote;
  };
  const std::vector<Message> remoteSends = split(sends, true);
  const std::vector<Message> remoteReceives = split(receives, false);
  remote_->setPatience(patience());
  remote_->exchangeWhile(remoteSends, remoteReceives, [&] { pump(local); });
}

void SharedMemoryTransport::pump(std::vector<Transfer>& transfers) {
  std::vector<char> taken;
  while (!transfers.empty()) {
    // Only the first unfinished transfer of each pipe may move.
    taken.assign(2 * neighbours_.size(), 0);
    bool moved = false;
    for (Transfer& transfer : transfers) {
      if (std::exchange(taken[2 * transfer.seat + (transfer.outgoing ? 1 : 0)], 1) == 0) {
        moved = advance(transfer) || moved;
      }
    }
    std::erase_if(transfers, std::mem_fn(&Transfer::finished));
    if (!moved) {
      await(
          [&] {
            return std::ranges::any_of(transfers, [&](auto& each) { return room(each) > 0; });
          },
          [&](int seat) { return std::ranges::count(transfers, seat, &Transfer::seat) > 0; });
    }
  }
}

int64_t SharedMemoryTransport::room(const Transfer& transfer) const {
  const int own = segment_->seat();
  const Pipe& pipe =
      transfer.outgoing ? segment_->pipe(own, transfer.seat) : segment_->pipe(transfer.seat, own);
  const int64_t filled = pipe.written - pipe.read;
  return transfer.outgoing ? segment_->pipeBytes() - filled : filled;
}

bool SharedMemoryTransport::advance(Transfer& transfer) {
  const int from = transfer.outgoing ? segment_->seat() : transfer.seat;
  const int to = transfer.outgoing ? transfer.seat : segment_->seat();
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
    at += (bytes + kLine - 1) / kLine * kLine;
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
    segment_->wake(transfer.seat);
  }
  return at > begin;
}

std::byte* SharedMemoryTransport::pane(int rank) {
  return seatOfRank_[rank] >= 0 ? segment_->pane(seatOfRank_[rank]) : nullptr;
}

void SharedMemoryTransport::meet(std::span<const int> ranks) {
  const int own = segment_->seat();
  for (const int rank : ranks) {
    if (const int seat = seatOfRank_[rank]; seat != own) {
      ++segment_->pipe(own, seat).meetings;
      segment_->wake(seat);
    }
  }
  const auto lagging = [&](int seat) {
    return seat != own && segment_->pipe(seat, own).meetings < segment_->pipe(own, seat).meetings;
  };
  await(
      [&] {
        return std::ranges::none_of(ranks, [&](int rank) { return lagging(seatOfRank_[rank]); });
      },
      lagging);
}

void SharedMemoryTransport::await(const std::function<bool()>& ready,
                                  const std::function<bool(int)>& lagging) {
  const auto begin = Clock::now();
  segment_->await(ready, [&] {
    const auto waited = Clock::now() - begin;
    patience().allowInterrupt(waited);
    if (segment_->gone(segment_->seat())) {
      throw std::runtime_error("this rank has disconnected");
    }
    for (int seat = 0; seat < segment_->seats(); ++seat) {
      // A rank may have done its part just before it left, so that is looked at last.
      const bool gone = lagging(seat) && segment_->gone(seat);
      if ((gone || waited > patience().timeout) && lagging(seat) && !ready()) {
        const std::string who = "rank " + std::to_string(neighbours_[seat]);
        throw std::runtime_error(gone ? who + " has died or disconnected"
                                      : timedOutAfter(patience().timeout) + " waiting for " + who);
      }
    }
  });
}

void SharedMemoryTransport::disconnect() {
  segment_->leave();
  remote_->disconnect();
}

bool SharedMemoryTransport::lost(int peer) {
  return seatOfRank_[peer] >= 0 ? segment_->gone(seatOfRank_[peer]) : remote_->lost(peer);
}

}  // namespace adasum
