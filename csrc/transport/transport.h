// All that a schedule knows about moving bytes between the ranks of one group.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "common/failure.h"

namespace adasum {

struct Message {
  int peer;
  std::byte* data;
  int64_t bytes;
};

using Messages = std::span<const Message>;

// A buffer for each rank of this host, which all of them can read and write in place.
class SharedBuffers {
 public:
  virtual ~SharedBuffers() = default;

  virtual int64_t bufferBytes() const = 0;
  // Null for a rank on another host.
  virtual std::byte* bufferOf(int rank) = 0;
  // Waits until all of `ranks` have called it. Then each sees what the others wrote before.
  virtual void barrier(std::span<const int> ranks) = 0;
};

struct WaitLimits {
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  void (*interrupt)() = nullptr;  // may throw
  bool background = false;        // the caller's thread goes on meanwhile

  // For a waiting loop to call. Short waits are left alone, since asking takes Python's lock.
  void allowInterrupt(std::chrono::nanoseconds waited) const {
    if (interrupt != nullptr && waited > std::chrono::milliseconds(50)) {
      interrupt();
    }
  }
};

class Transport {
 public:
  struct Traits {
    bool interruptible = false;        // honours WaitLimits::interrupt
    bool takesDeviceMemory = false;    // although it blocks the host
    bool releasesOnFailure = true;     // or else a failed exchange may use its buffers for ever
    bool messagesHaveFutures = false;  // the sends and receives of the library behind it
  };

  Transport(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Transport() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Starts all the messages together and returns when all are done, or on an accelerator, when all
  // are queued on the current stream. There are no tags: messages between two ranks match in order.
  // A send may block until it is received. No message is empty. In host memory, a receive of up to
  // 256 KiB may be longer than the message that it gets. Throws if a peer is lost or time runs out.
  virtual void exchange(Messages sends, Messages receives) = 0;

  virtual Traits traits() const { return {}; }
  virtual SharedBuffers* sharedBuffers() { return nullptr; }

  // These two may be called from any thread.
  // Makes every exchange fail from now on, and the peers' too if it can.
  virtual void disconnect() {}
  // Whether `peer` is known to have died or disconnected.
  virtual bool lost(int /*peer*/) { return false; }

  void setWaitLimits(WaitLimits limits) { limits_ = limits; }

 protected:
  const WaitLimits& waitLimits() const { return limits_; }

 private:
  int rank_;
  int size_;
  WaitLimits limits_;
};

// A transport whose messages move while the caller does something else.
class BackgroundTransport : public Transport {
 public:
  using Transport::Transport;

  virtual void exchangeWhile(Messages sends, Messages receives,
                             const std::function<void()>& meanwhile) = 0;
  void exchange(Messages sends, Messages receives) final {
    exchangeWhile(sends, receives, [] {});
  }
};

}  // namespace adasum
