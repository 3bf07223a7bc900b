// The user's sends and receives. Unlike a schedule's messages they match by tag and in any order,
// any thread may post them, and each ends by itself.
#pragma once

#include "common/clock.h"
#include "transport/transport.h"

namespace adasum {

struct TaggedMessage {
  static constexpr int kAnyRank = -1;
  // Gets the peer, and the error if any. Does not throw.
  using Done = std::function<void(int peer, const std::exception_ptr&)>;

  Message message;
  int tag;
  bool outgoing;
  Done done;
};

class Messenger {
 public:
  using Id = uint64_t;

  virtual ~Messenger() = default;

  // `done` runs on any thread, perhaps before this returns, but never if this throws.
  virtual Id post(TaggedMessage message) = 0;

  // For a thread that wants a message to end. It may first move messages itself, until `ended`
  // but not past the deadline. Then it says when it starts and stops sleeping.
  virtual void help(const std::function<bool()>& /*ended*/, int /*peer*/,
                    Clock::time_point /*deadline*/) {}
  virtual void setAwaited(Id /*message*/, bool /*awaited*/) {}

  // Once the transport is disconnected: fails all unfinished messages, now and later.
  virtual void cancel() = 0;
  // No message may be posted afterwards.
  virtual void join() = 0;
};

}  // namespace adasum
