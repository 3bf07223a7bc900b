// The messages of one exchange that stay inside the host, in a queue for each peer.
#pragma once

#include "transport/shared_memory/protocol.h"

namespace adasum {

class LocalExchange {
 public:
  enum class Mode : uint8_t {
    Plain,
    Busy,     // this rank has other work than sending
    InPlace,  // see Transport::exchangeInPlace
  };

  LocalExchange(const SharedSegment& segment, Protocol& protocol)
      : localRank_(segment.localRank()), protocol_(protocol), peers_(segment.localSize()) {}

  void begin(Mode mode);
  void receive(const Message& message, int localPeer);
  // After all receives.
  void send(const Message& message, int localPeer);

  // Each takes a short step with every peer, and returns whether anything moved.
  bool advanceSends();
  bool advanceReceives();
  // Shows `use` where the receives lie, and then lets their senders have that memory back.
  void useInPlace(const std::function<void(Messages)>& use);

  bool sending() const { return unsent_ > 0; }
  bool receiving() const { return unreceived_ > 0; }
  bool awaits(int localPeer) const;
  // Whether a peer may still read memory of this rank's own.
  bool lends() const;

 private:
  struct Send : Protocol::Send {
    size_t firstReader;  // in readers_
    size_t readers = 1;
  };

  // Indices into sends_ or receives_.
  struct Queue {
    std::vector<size_t> entries;
    size_t next = 0;

    bool empty() const { return next == entries.size(); }
    size_t front() const { return entries[next]; }
    void clear() {
      entries.clear();
      next = 0;
    }
  };

  struct Peer {
    Queue sends;
    Queue receives;
  };

  int localRank_;
  Protocol& protocol_;
  Mode mode_ = Mode::Plain;
  std::vector<Peer> peers_;
  std::vector<Send> sends_;
  std::vector<int> readers_;
  std::vector<Protocol::Receive> receives_;
  std::vector<Message> arrived_;
  int unsent_ = 0;
  int unreceived_ = 0;
};

}  // namespace adasum
