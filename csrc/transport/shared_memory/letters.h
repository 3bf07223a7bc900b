// The user's sends and receives inside a host, which match by tag and in any order. A sender
// *offers* each message. A short one comes whole with its offer, in a slot, and is then sent. For
// any other the receiver *replies* once it has a matching receive, and says how much it has:
//
//     lent from its memory    offer ──►  (the receiver copies it)  ◄── reply: all
//     any other               offer ──►  ◄── reply: nothing        part ──►  part ──► ...
//
// So a message that nobody receives takes no more than a slot, and holds up no other.
#pragma once

#include <deque>
#include <map>
#include <utility>

#include "transport/shared_memory/peer_memory.h"
#include "transport/shared_memory/pipes.h"

namespace adasum {

// One send or receive. Local ranks are the group's here.
struct Letter {
  static constexpr int kAnyRank = -1;
  // Gets the peer, and the error if any. Does not throw.
  using Done = std::function<void(int peer, const std::exception_ptr&)>;

  Message message;
  int tag;
  bool outgoing;
  Done done;

  uint64_t id = 0;  // in the order of posting; once matched, a receive has its send's
  int64_t length = message.bytes;
  int64_t moved = 0;
  Packet::Where where = Packet::Where::Heap;  // of a receive that copies by itself
  int64_t address = 0;
  std::exception_ptr error = {};
};

using LetterPtr = std::unique_ptr<Letter>;

// Never waits. For one thread at a time, except for hasNews().
class Letters {
 public:
  Letters(const SharedSegment& segment, Pipes pipes, CopyBytes copy);

  void add(LetterPtr letter);
  // Takes a short step with every peer, and returns whether anything moved.
  bool advance();
  // Whether advance() may have something to do.
  bool hasNews() const;
  bool awaits(int peer) const;
  bool awaitsAnyRank() const;
  void failAll(const Failure& failure);

  std::vector<LetterPtr> takeEnded() { return std::exchange(ended_, {}); }

 private:
  enum Kind : uint8_t { kOffer, kReply, kPart };
  using Queue = std::deque<LetterPtr>;
  using Key = std::pair<int, int>;  // tag and peer

  struct Offer {
    Packet packet;
    uint64_t arrival;
  };

  struct Peer {
    Queue toPost;    // sends to offer, and receives to reply for
    Queue toStream;  // sends that have their reply
    Queue toCopy;    // receives from its own memory
    std::map<uint64_t, LetterPtr> offered;
    std::map<uint64_t, LetterPtr> arriving;
    int64_t unmatched = 0;  // receives that name it
    uint64_t lastPart = 0;  // its packet's number
    Clock::time_point seenAlive;
  };

  void addReceive(LetterPtr letter);
  bool takePacket(int peer);
  void takeOffer(int peer, const Packet& packet);
  void match(LetterPtr letter, int peer, const Packet& offer);
  void unload(Letter& letter, const Packet& packet);
  bool copyFromPeer(int peer);
  bool isGone(int peer);
  bool post(int peer);
  bool stream(int peer);
  bool load(Letter& letter, Packet& packet, int amongSlots);
  void end(LetterPtr letter, std::exception_ptr error = {});

  const SharedSegment& segment_;
  Pipes pipes_;
  PeerMemory memory_;
  const SharedHeap& heap_ = SharedHeap::ofProcess();
  CopyBytes copy_;
  std::vector<Peer> peers_;
  std::multimap<Key, LetterPtr> receives_;  // unmatched, as are the offers
  std::multimap<Key, Offer> offers_;
  uint64_t count_ = 0;
  std::atomic<bool> queued_ = false;  // whether any peer's queues hold a letter
  std::vector<LetterPtr> ended_;
};

}  // namespace adasum
