// All that a schedule knows about moving bytes between the ranks of one group.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>

namespace adasum {

struct Message {
  int peer;
  std::byte* data;
  int64_t bytes;
};

using Messages = std::span<const Message>;

// Memory that the ranks of one host can read and write in place, in a pane for each.
class Window {
 public:
  virtual ~Window() = default;

  virtual int64_t paneBytes() const = 0;
  // Null for a rank on another host.
  virtual std::byte* pane(int rank) = 0;
  // Waits until all of `ranks` have called it. Then each sees what the others wrote before.
  virtual void meet(std::span<const int> ranks) = 0;
};

struct Patience {
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  void (*interrupt)() = nullptr;  // may throw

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
    bool interruptible = false;      // honours Patience::interrupt
    bool takesDeviceMemory = false;  // although it blocks the host
    bool releasesOnFailure = true;   // or else a failed exchange may use its buffers for ever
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
  virtual Window* window() { return nullptr; }

  // These two may be called from any thread.
  // Makes every exchange fail from now on, and the peers' too if it can.
  virtual void disconnect() {}
  // Whether `peer` is known to have died or disconnected.
  virtual bool lost(int /*peer*/) { return false; }

  void setPatience(Patience patience) { patience_ = patience; }

 protected:
  const Patience& patience() const { return patience_; }

 private:
  int rank_;
  int size_;
  Patience patience_;
};

}  // namespace adasum
