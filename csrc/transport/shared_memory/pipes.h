// One rank's end of a lane. A *pipe* is a ring of packets from one rank to another, and a *packet*
// is a cache line that says where the next bytes of a message lie. Mostly that is a *slot* of the
// sender's, which several ranks may read, and which is free again once all have returned it.
//
//     | a pipe for each ordered pair | for each rank: its slots' counts of readers, and its slots |
#pragma once

#include <vector>

#include "transport/shared_memory/segment.h"

namespace adasum {

using CopyBytes = void (*)(std::byte* to, const std::byte* from, int64_t bytes);

struct Packet {
  enum class Where : uint8_t { Packet, Slot, Heap, Process };
  static constexpr int64_t kMostBytes = 24;
  static bool isLoan(Where where) { return where == Where::Heap || where == Where::Process; }

  Where where = Where::Packet;
  uint8_t kind = 0;  // this and the next two are Matcher's
  int32_t tag = 0;
  uint64_t id = 0;
  int64_t length = 0;  // of the whole message
  int64_t bytes = 0;   // of this part
  union {
    int64_t address = 0;  // the slot's number, or the place in the sender's heap or process
    std::array<std::byte, kMostBytes> data;
  };
};

// For one thread at a time, except for peek().
class Pipes {
 public:
  // The segment's allocation has ended.
  Pipes(const SharedSegment& segment, Lane lane);

  // Zero on all ranks alike if there was too little memory, and then nothing else may be used.
  int64_t slotBytes() const { return slotBytes_; }
  int slotCount() const { return slotCount_; }

  // The sender's side.
  bool hasRoom(int localPeer);
  // Returns the packet's number, which is not zero.
  uint64_t post(int localPeer, const Packet& packet);
  uint64_t posted(int localPeer) const { return counts_[localPeer].posted; }
  bool wasRead(int localPeer, uint64_t number) const;
  bool wasDeclined(int localPeer, uint64_t number) const;
  // One of the first `among`, or -1.
  int takeSlot(int readerCount, int among);
  std::byte* slot(int localRank, int64_t number) const;

  // The receiver's side. Null if no packet has come.
  const Packet* peek(int localPeer) const;
  // To decline is to ask for the same bytes in another way.
  void pop(int localPeer, bool decline = false);
  void returnSlot(int localPeer, int64_t number);

  // A barrier's two halves.
  void arrive(int localPeer);
  bool hasArrived(int localPeer) const;

 private:
  struct Pipe;
  struct Readers;
  // Of the pipe to a peer.
  struct Counts {
    uint64_t posted = 0;
    uint64_t seenRead = 0;
    uint64_t barriers = 0;
  };

  Pipe& pipe(int from, int to) const;
  Readers& readers(int localRank, int64_t slot) const;

  const SharedSegment& segment_;
  Lane lane_;
  int own_;
  int slotCount_;
  int64_t slotBytes_ = 0;
  std::byte* pipes_;
  std::byte* slots_ = nullptr;
  std::vector<Counts> counts_;
};

}  // namespace adasum
