#include "transport/shared_memory/protocol.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace adasum {
namespace {

using Where = Packet::Where;

// A loan costs the sender a wait.
constexpr int64_t kFewestLentBytes = 16 << 10;
constexpr int64_t kFewestPartBytes = 16 << 10;
// Of a loan, between looks at the other messages.
constexpr int64_t kHeapStrideBytes = 256 << 10;
constexpr int64_t kKernelStrideBytes = 2 << 20;

}  // namespace

Protocol::Protocol(const SharedSegment& segment, Lane lane, CopyBytes copy)
    : segment_(segment),
      pipes_(segment, lane),
      memory_(segment),
      copy_(copy),
      peers_(segment.localSize()) {}

Protocol::Send Protocol::begin(const Message& message, int localPeer, bool kernelPays) const {
  const Peer& peer = peers_[localPeer];
  if (message.bytes >= kFewestLentBytes && peer.readsHeap) {
    if (const auto offset = heap_.offsetOf(message.data, message.bytes)) {
      return {message, localPeer, Where::Heap, *offset};
    }
  }
  const Where where = message.bytes <= Packet::kMostBytes ? Where::Packet
                      : kernelPays && peer.readsProcess   ? Where::Process
                                                          : Where::Slot;
  return {message, localPeer, where, std::bit_cast<int64_t>(message.data)};
}

bool Protocol::advance(Send& send, std::span<const int> readers, bool inPlace) {
  if (Packet::isLoan(send.where)) {
    return advanceLoan(send);
  }
  if (!std::ranges::all_of(readers, [&](int reader) { return pipes_.hasRoom(reader); })) {
    return false;
  }
  const int64_t length = send.message.bytes;
  // In several parts, the receiver's copy overlaps ours.
  const int64_t part =
      inPlace ? length : std::max(kFewestPartBytes, length / 8 / kCacheLine * kCacheLine);
  Packet packet{.length = length,
                .bytes = std::min({length - send.done, part, pipes_.slotBytes()})};
  if (send.where == Where::Packet) {
    std::memcpy(packet.data.data(), send.message.data, packet.bytes);
  } else if (!load(packet, send.message.data + send.done, static_cast<int>(readers.size()),
                   pipes_.slotCount())) {
    return false;
  }
  send.done += packet.bytes;
  for (const int reader : readers) {
    pipes_.post(reader, packet);
  }
  return true;
}

bool Protocol::advanceLoan(Send& send) {
  const int64_t bytes = send.message.bytes;
  if (send.loan == 0) {
    if (pipes_.hasRoom(send.localPeer)) {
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
    send.done = bytes;
  }
  return true;
}

bool Protocol::advance(Receive& receive, bool inPlace) {
  const Packet* next = pipes_.peek(receive.localPeer);
  if (next == nullptr) {
    return false;
  }
  const Packet packet = *next;
  Message& message = receive.message;
  if (packet.length > message.bytes) {
    throw std::runtime_error("a message from rank " + std::to_string(message.peer) +
                             " is longer than expected");
  }
  if (Packet::isLoan(packet.where)) {
    takeLoan(receive, packet, inPlace);
  } else if (inPlace && packet.where == Where::Slot && packet.bytes == packet.length) {
    // The sender has a slot for each of its peers, so holding one keeps nobody waiting.
    message.data = pipes_.slot(receive.localPeer, packet.address);
    receive.held = true;
  } else {
    unload(packet, receive.localPeer, message.data + receive.done);
    receive.done += packet.bytes;
    pipes_.pop(receive.localPeer);
  }
  receive.ended = receive.held || receive.done == packet.length;
  return true;
}

void Protocol::takeLoan(Receive& receive, const Packet& loan, bool inPlace) {
  const std::byte* from = inPlace && loan.where == Where::Heap
                              ? memory_.inHeap(receive.localPeer, loan.address, loan.length)
                              : nullptr;
  if (from != nullptr) {
    receive.message.data = const_cast<std::byte*>(from);
    receive.held = true;
  } else if (const bool copied = copyLoan(receive, loan); !copied || receive.done == loan.length) {
    pipes_.pop(receive.localPeer, /*decline=*/!copied);
  }
}

bool Protocol::copyLoan(Receive& receive, const Packet& loan) {
  const bool inHeap = loan.where == Where::Heap;
  const std::byte* from =
      inHeap ? memory_.inHeap(receive.localPeer, loan.address, loan.length) : nullptr;
  const int64_t bytes =
      std::min(loan.length - receive.done, inHeap ? kHeapStrideBytes : kKernelStrideBytes);
  std::byte* to = receive.message.data + receive.done;
  if (from != nullptr) {
    copy_(to, from + receive.done, bytes);
  } else if (inHeap ||
             !memory_.copyFromProcess(receive.localPeer, to, loan.address + receive.done, bytes)) {
    receive.done = 0;
    return false;
  }
  receive.done += bytes;
  if (receive.done == loan.length && segment_.leftMeanwhile(receive.localPeer)) {
    throw Error({Failure::Kind::PeerLost, {receive.message.peer}});
  }
  return true;
}

void Protocol::release(Receive& receive) {
  receive.held = false;
  if (const Packet& packet = *pipes_.peek(receive.localPeer); packet.where == Where::Slot) {
    pipes_.returnSlot(receive.localPeer, packet.address);
  } else if (segment_.leftMeanwhile(receive.localPeer)) {
    throw Error({Failure::Kind::PeerLost, {receive.message.peer}});
  }
  pipes_.pop(receive.localPeer);
}

bool Protocol::load(Packet& packet, const std::byte* from, int readers, int among) {
  const int slot = pipes_.takeSlot(readers, among);
  if (slot >= 0) {
    packet.where = Where::Slot;
    packet.address = slot;
    copy_(pipes_.slot(segment_.localRank(), slot), from, packet.bytes);
  }
  return slot >= 0;
}

void Protocol::unload(const Packet& packet, int localPeer, std::byte* to) {
  if (packet.where == Where::Slot) {
    copy_(to, pipes_.slot(localPeer, packet.address), packet.bytes);
    pipes_.returnSlot(localPeer, packet.address);
  } else {
    std::copy_n(packet.data.data(), packet.bytes, to);
  }
}

}  // namespace adasum
