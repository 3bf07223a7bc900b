// The messages of one exchange that stay inside the host. Each takes the cheapest of four ways:
//
//     a few bytes                    in the packet itself
//     from the shared heap           *lent*: the receiver reads it in place, and the sender waits
//     larger, from a busy sender     lent too, and the kernel copies it from process to process
//     any other                      through slots, written once for all who get the same bytes
//
// A receiver may decline a loan, and then gets slots.
#pragma once

#include "transport/shared_memory/peer_memory.h"
#include "transport/shared_memory/pipes.h"

namespace adasum {

class LocalExchange {
 public:
  LocalExchange(const SharedSegment& segment, Pipes& pipes, PeerMemory& peers, CopyBytes copy);

  enum class Mode : uint8_t {
    Plain,
    Busy,     // this rank has other work than sending
    InPlace,  // see Transport::exchangeInPlace
  };

  void begin(Mode mode);
  // In place, this may change where `message` points.
  void receive(Message& message, int localPeer);
  // After all receives.
  void send(const Message& message, int localPeer);

  // Each takes a short step with every peer, and returns whether anything moved.
  bool advanceSends();
  bool advanceReceives();
  // Ends the use of what was received in place.
  void letGo();

  bool sending() const { return unsent_ > 0; }
  bool receiving() const { return unreceived_ > 0; }
  bool awaits(int localPeer) const;
  // Whether a peer may still read memory of this rank's own.
  bool lends() const;

 private:
  using Where = Packet::Where;
  static constexpr int kNone = -1;

  struct Send {
    Message message;
    int localPeer;
    Where where;
    int64_t address;
    int readers = 1;  // this and the next sends share their slots; 0 in all but the first
    int next = kNone;
    int64_t done = 0;
    uint64_t loan = 0;  // its packet's number
  };

  struct Receive {
    Message* message;
    int next = kNone;
    int64_t done = 0;
  };

  // Of sends or receives, linked by `next`.
  struct Queue {
    int first = kNone;
    int last = kNone;
  };

  struct Peer {
    Queue sends;
    Queue receives;
    const Message* held = nullptr;  // in place, so its packet is still in the pipe
    bool readsHeap = true;
    bool readsProcess = true;
  };

  template <class Entry>
  static void append(std::vector<Entry>& entries, Queue& queue, const Entry& entry);

  bool advanceLoan(Send& send);
  bool advanceCopy(std::span<Send> sends);
  void finish(const Send& send);
  void take(Receive& receive, int localPeer, const Packet& packet);
  void giveBack(const Message& message, int localPeer, const Packet& packet);

  const SharedSegment& segment_;
  Pipes& pipes_;
  PeerMemory& memory_;
  const SharedHeap& heap_ = SharedHeap::ofProcess();
  CopyBytes copy_;
  Mode mode_ = Mode::Plain;
  std::vector<Peer> peers_;
  std::vector<Send> sends_;
  std::vector<Receive> receives_;
  int firstSharer_ = 0;  // of the last send's slots
  int unsent_ = 0;
  int unreceived_ = 0;
};

}  // namespace adasum
