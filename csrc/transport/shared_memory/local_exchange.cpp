#include "transport/shared_memory/local_exchange.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace adasum {
namespace {

// A loan costs the sender a wait.
constexpr int64_t kFewestLentBytes = 16 << 10;
constexpr int64_t kFewestPartBytes = 16 << 10;
// Of a loan, between looks at the other messages.
constexpr int64_t kStrideBytes = 256 << 10;

}  // namespace

LocalExchange::LocalExchange(const SharedSegment& segment, Pipes& pipes, PeerMemory& peers,
                             CopyBytes copy)
    : segment_(segment), pipes_(pipes), memory_(peers), copy_(copy), peers_(segment.localSize()) {}

void LocalExchange::begin(Mode mode) {
  mode_ = mode;
  sends_.clear();
  receives_.clear();
  unsent_ = unreceived_ = 0;
  for (Peer& peer : peers_) {
    peer.sends = peer.receives = {};
    peer.held = nullptr;
  }
}

template <class Entry>
void LocalExchange::append(std::vector<Entry>& entries, Queue& queue, const Entry& entry) {
  const int index = static_cast<int>(entries.size());
  (queue.first == kNone ? queue.first : entries[queue.last].next) = index;
  queue.last = index;
  entries.push_back(entry);
}

void LocalExchange::send(const Message& message, int localPeer) {
  Peer& peer = peers_[localPeer];
  Send send{message, localPeer, Where::Slot, std::bit_cast<int64_t>(message.data)};
  const auto sharesSlotsOf = [&](const Send& first) {
    return first.where != Where::Heap && first.message.data == message.data &&
           first.message.bytes == message.bytes && peer.sends.last < firstSharer_;
  };
  if (message.bytes <= Packet::kMostBytes) {
    send.where = Where::Packet;
  } else if (const auto offset = message.bytes >= kFewestLentBytes && peer.readsHeap
                                     ? heap_.offsetOf(message.data, message.bytes)
                                     : std::nullopt) {
    send.where = Where::Heap;
    send.address = *offset;
  } else if (!sends_.empty() && sharesSlotsOf(sends_[firstSharer_])) {
    sends_[firstSharer_].where = Where::Slot;
    ++sends_[firstSharer_].readers;
    send.readers = 0;
  } else if (mode_ == Mode::Busy && peer.readsProcess && message.bytes >= kFewestKernelBytes &&
             message.bytes <= kMostKernelBytes && (!receiving() || kernelCopyPays(message.bytes))) {
    send.where = Where::Process;
  }
  if (send.readers > 0) {
    firstSharer_ = static_cast<int>(sends_.size());
  }
  append(sends_, peer.sends, send);
  ++unsent_;
}

void LocalExchange::receive(Message& message, int localPeer) {
  append(receives_, peers_[localPeer].receives, {&message});
  ++unreceived_;
}

bool LocalExchange::advanceSends() {
  bool moved = false;
  for (size_t step = 1; step < peers_.size() && sending(); ++step) {
    const int first = peers_[(segment_.localRank() + step) % peers_.size()].sends.first;
    if (first == kNone || sends_[first].readers == 0) {
      continue;
    }
    Send& send = sends_[first];
    const bool lent = send.where == Where::Heap || send.where == Where::Process;
    moved |= lent ? advanceLoan(send) : advanceCopy(std::span(sends_).subspan(first, send.readers));
  }
  return moved;
}

bool LocalExchange::advanceLoan(Send& send) {
  if (send.loan == 0) {
    if (pipes_.hasRoom(send.localPeer)) {
      const int64_t bytes = send.message.bytes;
      send.loan = pipes_.post(
          send.localPeer,
          {.where = send.where, .length = bytes, .bytes = bytes, .address = send.address});
    }
    return send.loan != 0;
  }
  if (!pipes_.wasRead(send.localPeer, send.loan)) {
    return false;
  }
  if (pipes_.wasDeclined(send.localPeer, std::exchange(send.loan, 0))) {
    Peer& peer = peers_[send.localPeer];
    (send.where == Where::Heap ? peer.readsHeap : peer.readsProcess) = false;
    send.where = Where::Slot;
  } else {
    finish(send);
  }
  return true;
}

bool LocalExchange::advanceCopy(std::span<Send> sends) {
  if (!std::ranges::all_of(sends, [&](const Send& each) {
        return peers_[each.localPeer].sends.first == &each - sends_.data() &&
               pipes_.hasRoom(each.localPeer);
      })) {
    return false;
  }
  Send& send = sends[0];
  // In several parts, the receiver's copy overlaps ours.
  const int64_t part =
      mode_ == Mode::InPlace
          ? send.message.bytes
          : std::max(kFewestPartBytes, send.message.bytes / 8 / kCacheLine * kCacheLine);
  Packet packet{.where = send.where,
                .length = send.message.bytes,
                .bytes = std::min({send.message.bytes - send.done, part, pipes_.slotBytes()})};
  if (send.where == Where::Packet) {
    std::memcpy(packet.data.data(), send.message.data, packet.bytes);
  } else {
    packet.address = pipes_.takeSlot(send.readers, pipes_.slotCount());
    if (packet.address < 0) {
      return false;
    }
    copy_(pipes_.slot(segment_.localRank(), packet.address), send.message.data + send.done,
          packet.bytes);
  }
  send.done += packet.bytes;
  for (const Send& each : sends) {
    pipes_.post(each.localPeer, packet);
    if (send.done == packet.length) {
      finish(each);
    }
  }
  return true;
}

void LocalExchange::finish(const Send& send) {
  peers_[send.localPeer].sends.first = send.next;
  --unsent_;
}

bool LocalExchange::advanceReceives() {
  bool moved = false;
  for (size_t step = peers_.size() - 1; step > 0 && receiving(); --step) {
    const int localPeer = static_cast<int>((segment_.localRank() + step) % peers_.size());
    const int first = peers_[localPeer].receives.first;
    if (const Packet* packet = first == kNone ? nullptr : pipes_.peek(localPeer)) {
      take(receives_[first], localPeer, Packet(*packet));
      moved = true;
    }
  }
  return moved;
}

void LocalExchange::take(Receive& receive, int localPeer, const Packet& packet) {
  Message& message = *receive.message;
  if (packet.length > message.bytes) {
    throw std::runtime_error("a message from rank " + std::to_string(message.peer) +
                             " is longer than expected");
  }
  const std::byte* from = packet.where == Where::Packet ? packet.data.data()
                          : packet.where == Where::Slot ? pipes_.slot(localPeer, packet.address)
                          : packet.where == Where::Heap
                              ? memory_.inHeap(localPeer, packet.address, packet.bytes)
                              : nullptr;
  if (from == nullptr) {
    if (packet.where == Where::Heap ||
        !memory_.copyFromProcess(localPeer, message.data, packet.address, packet.bytes)) {
      receive.done = 0;
      pipes_.pop(localPeer, /*decline=*/true);
      return;
    }
    receive.done = packet.length;
    giveBack(message, localPeer, packet);
  } else if (mode_ == Mode::InPlace && packet.where != Where::Packet &&
             packet.bytes == packet.length) {
    // The sender has a slot for each of its peers, so holding one keeps nobody waiting.
    message.data = const_cast<std::byte*>(from);
    peers_[localPeer].held = &message;
    receive.done = packet.length;
  } else {
    const bool lent = packet.where == Where::Heap;
    const int64_t bytes = lent ? std::min(packet.bytes - receive.done, kStrideBytes) : packet.bytes;
    copy_(message.data + receive.done, from + (lent ? receive.done : 0), bytes);
    receive.done += bytes;
    if (!lent || receive.done == packet.length) {
      giveBack(message, localPeer, packet);
    }
  }
  if (receive.done == packet.length) {
    peers_[localPeer].receives.first = receive.next;
    --unreceived_;
  }
}

void LocalExchange::giveBack(const Message& message, int localPeer, const Packet& packet) {
  if (packet.where == Where::Slot) {
    pipes_.returnSlot(localPeer, packet.address);
  } else if (packet.where != Where::Packet && segment_.leftMeanwhile(localPeer)) {
    throw Error({Failure::Kind::PeerLost, {message.peer}});
  }
  pipes_.pop(localPeer);
}

void LocalExchange::letGo() {
  for (int localPeer = 0; localPeer < std::ssize(peers_); ++localPeer) {
    if (const Message* held = std::exchange(peers_[localPeer].held, nullptr)) {
      giveBack(*held, localPeer, *pipes_.peek(localPeer));
    }
  }
}

bool LocalExchange::awaits(int localPeer) const {
  const Peer& peer = peers_[localPeer];
  // One that has all its packets may still have the slots that we need for another.
  return peer.sends.first != kNone || peer.receives.first != kNone ||
         (sending() && localPeer != segment_.localRank() && !pipes_.wasAllRead(localPeer));
}

bool LocalExchange::lends() const {
  return std::ranges::any_of(sends_, [](const Send& send) { return send.loan != 0; });
}

}  // namespace adasum
