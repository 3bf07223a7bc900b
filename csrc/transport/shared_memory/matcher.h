// Matches the user's sends with their receives, inside a host. As in MPI, a sender first sends a
// *request*. A short message comes whole with that, in a slot, and its send has then ended. A long
// one is lent with it, so that a receiver can copy it while the sender is busy, and then returns a
// *receipt*. Any other waits until the receiver has a matching receive and *clears* it. So a
// message that nobody receives takes no more than a slot, and holds up no other.
#pragma once

#include <deque>
#include <map>
#include <utility>

#include "transport/messenger.h"
#include "transport/shared_memory/protocol.h"

namespace adasum {

// Never waits. For one thread at a time, except for hasNews(). Local ranks are the group's here.
class Matcher {
 public:
  struct Entry : TaggedMessage {
    uint64_t id = 0;      // in the order of posting; once matched, a receive has its send's
    bool copied = false;  // from a loan
    std::exception_ptr error = {};
  };
  using EntryPtr = std::unique_ptr<Entry>;

  Matcher(const SharedSegment& segment, CopyBytes copy)
      : segment_(segment), protocol_(segment, kMailLane, copy), peers_(segment.localSize()) {}

  void add(EntryPtr entry);
  // Takes a short step with every peer, and returns whether anything moved.
  bool advance();
  // Whether advance() may have something to do.
  bool hasNews() const;
  bool awaits(int peer) const;
  bool awaitsAnyRank() const;
  // Also those that are added later, since a peer may still send the parts of an earlier one.
  void failAll(const Failure& failure);

  std::vector<EntryPtr> takeEnded() { return std::exchange(ended_, {}); }

 private:
  enum Kind : uint8_t { kData, kRequest, kClearance, kReceipt };
  using Key = std::pair<int, int>;  // tag and peer

  struct Unexpected {
    Packet request;
    uint64_t arrival;
  };

  struct Borrowed {
    EntryPtr entry;
    Protocol::Receive receive;
    Packet request;
  };

  struct Peer {
    std::deque<EntryPtr> toPost;  // sends to request, and receives to answer for
    std::deque<Borrowed> borrowed;
    std::map<uint64_t, EntryPtr> requested;
    std::deque<std::pair<EntryPtr, Protocol::Send>> sending;
    std::deque<std::pair<EntryPtr, Protocol::Receive>> receiving;
    int64_t unmatched = 0;  // receives that name it
    uint64_t lastData = 0;  // the latest such packet's number
    Clock::time_point seenAlive;
  };

  void addReceive(EntryPtr entry);
  bool takePacket(int peer);
  void takeRequest(int peer, const Packet& request);
  void match(EntryPtr receive, int peer, const Packet& request);
  bool isGone(int peer);
  bool copyLoan(int peer);
  bool post(int peer);
  bool sendData(int peer);
  void end(EntryPtr entry, std::exception_ptr error = {});

  const SharedSegment& segment_;
  Protocol protocol_;
  Pipes& pipes_ = protocol_.pipes();
  std::vector<Peer> peers_;
  std::multimap<Key, EntryPtr> receives_;  // unmatched
  std::multimap<Key, Unexpected> unexpected_;
  uint64_t count_ = 0;
  std::atomic<bool> queued_ = false;  // whether anything waits to be posted, sent or copied
  std::exception_ptr failure_;
  std::vector<EntryPtr> ended_;
};

}  // namespace adasum
