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

class Transport {
 public:
  Transport(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Transport() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Starts all the messages together and returns when all are done, or on an accelerator, when all
  // are queued on the current stream. There are no tags: messages between two ranks match in order.
  // A send may block until it is received. No message is empty. In host memory, a receive may be
  // longer than the message that it gets. Throws if a peer is lost or the timeout passes.
  virtual void exchange(Messages sends, Messages receives) = 0;

  void setTimeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }

 protected:
  std::chrono::milliseconds timeout() const { return timeout_; }

 private:
  int rank_;
  int size_;
  std::chrono::milliseconds timeout_ = std::chrono::minutes(30);
};

}  // namespace adasum
