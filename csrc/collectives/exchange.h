#pragma once

#include <vector>

#include "collectives/context.h"
#include "collectives/payload.h"

namespace adasum {

// One round of messages, spelled in ranges of a payload. A range that lies in one piece travels
// from and to its place; any other passes through the context's flat buffer. Empty ranges, and a
// rank's messages to itself, are dropped.
class Exchange {
 public:
  Exchange(Context& context, const Payload& payload) : context_(context), payload_(payload) {}

  void send(int peer, Range range);
  void receive(int peer, Range range);
  void receiveAside(int peer, Range range, std::byte* into);
  void run();

 private:
  bool drops(int peer, Range range) const;
  std::byte* flat(Range range);

  Context& context_;
  const Payload& payload_;
  std::vector<Message> sends_;
  std::vector<Message> receives_;
  std::vector<Range> toGather_;
  std::vector<Copy> toScatter_;
};

}  // namespace adasum
