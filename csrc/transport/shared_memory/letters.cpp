#include "transport/shared_memory/letters.h"

#include <algorithm>
#include <bit>

namespace adasum {
namespace {

constexpr int64_t kCopiedAtOnce = 1 << 20;
constexpr std::chrono::milliseconds kAliveFor{1};

std::exception_ptr lossOf(int peer) {
  return std::make_exception_ptr(Error({Failure::Kind::PeerLost, {peer}}));
}

LetterPtr takeFirst(std::deque<LetterPtr>& queue) {
  LetterPtr first = std::move(queue.front());
  queue.pop_front();
  return first;
}

// The one that was inserted first.
template <class Map>
auto findFirst(Map& map, const typename Map::key_type& key) {
  const auto found = map.lower_bound(key);
  return found != map.end() && found->first == key ? found : map.end();
}

}  // namespace

Letters::Letters(const SharedSegment& segment, Pipes pipes, CopyBytes copy)
    : segment_(segment),
      pipes_(std::move(pipes)),
      memory_(segment),
      copy_(copy),
      peers_(segment.localSize()) {}

void Letters::add(LetterPtr letter) {
  letter->id = ++count_;
  if (letter->outgoing) {
    peers_[letter->message.peer].toPost.push_back(std::move(letter));
  } else {
    addReceive(std::move(letter));
  }
}

void Letters::addReceive(LetterPtr letter) {
  const int wanted = letter->message.peer;
  const bool any = wanted == Letter::kAnyRank;
  auto oldest = offers_.end();
  for (int peer = any ? 0 : wanted; peer < (any ? segment_.localSize() : wanted + 1); ++peer) {
    const auto offer = findFirst(offers_, {letter->tag, peer});
    if (offer != offers_.end() &&
        (oldest == offers_.end() || offer->second.arrival < oldest->second.arrival)) {
      oldest = offer;
    }
  }
  if (oldest != offers_.end()) {
    const auto offer = offers_.extract(oldest);
    match(std::move(letter), offer.key().second, offer.mapped().packet);
    return;
  }
  if (!any) {
    ++peers_[wanted].unmatched;
  }
  const Key key{letter->tag, wanted};
  receives_.emplace(key, std::move(letter));
}

bool Letters::advance() {
  bool moved = false;
  bool queued = false;
  for (int peer = 0; peer < segment_.localSize(); ++peer) {
    if (peer != segment_.localRank()) {
      moved |= takePacket(peer);
      moved |= copyFromPeer(peer);
      moved |= post(peer);
      moved |= stream(peer);
      const Peer& its = peers_[peer];
      queued |= !its.toPost.empty() || !its.toStream.empty() || !its.toCopy.empty();
    }
  }
  queued_.store(queued, std::memory_order_relaxed);
  return moved;
}

bool Letters::hasNews() const {
  for (int peer = 0; peer < segment_.localSize(); ++peer) {
    if (peer != segment_.localRank() && pipes_.peek(peer) != nullptr) {
      return true;
    }
  }
  return queued_;
}

bool Letters::takePacket(int peer) {
  const Packet* next = pipes_.peek(peer);
  if (next == nullptr) {
    return false;
  }
  const Packet packet = *next;
  pipes_.pop(peer);
  Peer& its = peers_[peer];
  // A letter that is not found has failed meanwhile.
  if (packet.kind == kOffer) {
    takeOffer(peer, packet);
  } else if (packet.kind == kReply) {
    if (auto offered = its.offered.extract(packet.id)) {
      LetterPtr& letter = offered.mapped();
      packet.bytes == letter->length ? end(std::move(letter))
                                     : its.toStream.push_back(std::move(letter));
    }
  } else if (const auto arriving = its.arriving.find(packet.id); arriving != its.arriving.end()) {
    unload(*arriving->second, packet);
    if (arriving->second->moved == arriving->second->length) {
      end(std::move(its.arriving.extract(arriving).mapped()));
    }
  }
  return true;
}

void Letters::takeOffer(int peer, const Packet& packet) {
  auto receive = findFirst(receives_, {packet.tag, peer});
  const auto fromAny = findFirst(receives_, {packet.tag, Letter::kAnyRank});
  if (receive == receives_.end() ||
      (fromAny != receives_.end() && fromAny->second->id < receive->second->id)) {
    receive = fromAny;
  } else {
    --peers_[peer].unmatched;
  }
  if (receive == receives_.end()) {
    offers_.emplace(Key{packet.tag, peer}, Offer{packet, ++count_});
  } else {
    match(std::move(receives_.extract(receive).mapped()), peer, packet);
  }
}

void Letters::match(LetterPtr letter, int peer, const Packet& offer) {
  letter->message.peer = peer;
  letter->id = offer.id;
  letter->length = offer.length;
  if (offer.length > letter->message.bytes) {
    const RanksByValue sizes{{std::to_string(offer.length), {peer}},
                             {std::to_string(letter->message.bytes), {segment_.localRank()}}};
    end(std::move(letter), std::make_exception_ptr(Error({.kind = Failure::Kind::Disagreement,
                                                          .detail = "the bytes in a message",
                                                          .values = sizes})));
  } else if (offer.where == Packet::Where::Heap || offer.where == Packet::Where::Process) {
    letter->where = offer.where;
    letter->address = offer.address;
    peers_[peer].toCopy.push_back(std::move(letter));
  } else if (offer.bytes < offer.length) {
    peers_[peer].toPost.push_back(std::move(letter));
  } else {
    unload(*letter, offer);
    end(std::move(letter));
  }
}

void Letters::unload(Letter& letter, const Packet& packet) {
  if (packet.where == Packet::Where::Slot) {
    copy_(letter.message.data + letter.moved, pipes_.slot(letter.message.peer, packet.address),
          packet.bytes);
    pipes_.returnSlot(letter.message.peer, packet.address);
    letter.moved += packet.bytes;
  }
}

bool Letters::copyFromPeer(int peer) {
  Peer& its = peers_[peer];
  if (its.toCopy.empty()) {
    return false;
  }
  Letter& letter = *its.toCopy.front();
  const int64_t bytes = std::min(letter.length - letter.moved, kCopiedAtOnce);
  std::byte* const to = letter.message.data + letter.moved;
  bool copied = false;
  if (letter.where == Packet::Where::Process) {
    copied = memory_.copyFromProcess(peer, to, letter.address + letter.moved, bytes);
  } else if (const std::byte* from = memory_.inHeap(peer, letter.address, letter.length)) {
    copy_(to, from + letter.moved, bytes);
    copied = true;
  }
  letter.moved = copied ? letter.moved + bytes : 0;
  if (copied && letter.moved < letter.length) {
    return true;
  }
  if (segment_.leftMeanwhile(peer)) {
    end(takeFirst(its.toCopy), lossOf(peer));
  } else {
    its.toPost.push_back(takeFirst(its.toCopy));  // with nothing, if its memory is out of reach
  }
  return true;
}

bool Letters::load(Letter& letter, Packet& packet, int amongSlots) {
  const int slot = pipes_.takeSlot(1, amongSlots);
  if (slot >= 0) {
    packet.where = Packet::Where::Slot;
    packet.address = slot;
    packet.bytes = std::min(letter.length - letter.moved, pipes_.slotBytes());
    copy_(pipes_.slot(segment_.localRank(), slot), letter.message.data + letter.moved,
          packet.bytes);
    letter.moved += packet.bytes;
  }
  return slot >= 0;
}

// Asking the kernel would show in the time of a short letter, so an answer serves for a while.
bool Letters::isGone(int peer) {
  const auto now = Clock::now();
  if (now < peers_[peer].seenAlive + kAliveFor) {
    return segment_.member(peer).left;
  }
  const bool gone = segment_.gone(peer);
  peers_[peer].seenAlive = gone ? Clock::time_point() : now;
  return gone;
}

bool Letters::post(int peer) {
  Peer& its = peers_[peer];
  if (its.toPost.empty() || !pipes_.hasRoom(peer)) {
    return false;
  }
  LetterPtr letter = takeFirst(its.toPost);
  if (letter->outgoing && isGone(peer)) {
    end(std::move(letter), lossOf(peer));
    return true;
  }
  Packet packet{.kind = kOffer, .tag = letter->tag, .id = letter->id, .length = letter->length};
  if (!letter->outgoing) {
    packet.kind = kReply;
    packet.bytes = letter->moved;
  } else if (letter->length > pipes_.slotBytes()) {
    if (const auto offset = heap_.offsetOf(letter->message.data, letter->length)) {
      packet.where = Packet::Where::Heap;
      packet.address = *offset;
    } else if (kernelCopyPays(letter->length)) {
      packet.where = Packet::Where::Process;
      packet.address = std::bit_cast<int64_t>(letter->message.data);
    }
  } else if (letter->length > 0) {
    load(*letter, packet, pipes_.slotCount() / 2);  // the rest are for messages that are awaited
  }
  pipes_.post(peer, packet);
  if (letter->moved == letter->length) {
    end(std::move(letter));
  } else {
    (letter->outgoing ? its.offered : its.arriving)[packet.id] = std::move(letter);
  }
  return true;
}

bool Letters::stream(int peer) {
  Queue& queue = peers_[peer].toStream;
  if (queue.empty() || !pipes_.hasRoom(peer)) {
    return false;
  }
  Letter& letter = *queue.front();
  Packet packet{.kind = kPart, .id = letter.id};
  if (!load(letter, packet, pipes_.slotCount())) {
    return false;
  }
  peers_[peer].lastPart = pipes_.post(peer, packet);
  if (letter.moved == letter.length) {
    end(takeFirst(queue));
  }
  return true;
}

bool Letters::awaits(int peer) const {
  const Peer& its = peers_[peer];
  // Letters to others may be waiting for the slots that it has yet to read.
  const bool holdsSlots = queued_ && its.lastPart != 0 && !pipes_.wasRead(peer, its.lastPart);
  return its.unmatched > 0 || !its.toPost.empty() || !its.toStream.empty() ||
         !its.offered.empty() || !its.arriving.empty() || holdsSlots;
}

bool Letters::awaitsAnyRank() const {
  return std::ranges::any_of(
      receives_, [](const auto& each) { return each.first.second == Letter::kAnyRank; });
}

void Letters::failAll(const Failure& failure) {
  const auto error = std::make_exception_ptr(Error(failure));
  const auto failEach = [&](auto& map) {
    for (auto& [key, letter] : std::exchange(map, {})) {
      end(std::move(letter), error);
    }
  };
  failEach(receives_);
  for (Peer& its : peers_) {
    for (Queue* queue : {&its.toPost, &its.toStream, &its.toCopy}) {
      while (!queue->empty()) {
        end(takeFirst(*queue), error);
      }
    }
    failEach(its.offered);
    failEach(its.arriving);
    its.unmatched = 0;
  }
}

void Letters::end(LetterPtr letter, std::exception_ptr error) {
  letter->error = std::move(error);
  ended_.push_back(std::move(letter));
}

}  // namespace adasum
