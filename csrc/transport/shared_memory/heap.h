// Memory for tensors that the host's other ranks can read where they lie. A process has one heap,
// which outlives its groups: an anonymous file, of which each *block* is a part.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <span>

namespace adasum {

class SharedHeap {
 public:
  // Smaller tensors are copied as fast as they are lent.
  static constexpr int64_t kFewestBytes = 64 << 10;

  // What another process needs to open it.
  struct Address {
    int file = -1;
    dev_t device = 0;
    ino_t inode = 0;
  };

  // A forked child gets a new one, and in place of the old one's blocks a private copy.
  static SharedHeap& ofProcess();

  const Address& address() const { return address_; }

  // Null if `bytes` are too few, or there is too little memory.
  std::byte* allocate(int64_t bytes);
  void release(std::byte* data);

  // Where in the file these bytes lie, if they do.
  std::optional<int64_t> offsetOf(const std::byte* data, int64_t bytes) const;

 private:
  struct Block {
    std::byte* data;
    int64_t offset;
    int64_t bytes;
  };
  using Blocks = std::list<Block>;

  SharedHeap();
  std::byte* takeFresh(int64_t bytes);
  void shrinkIdleTo(int64_t bytes);
  void takeSnapshot();
  void dropSnapshot() const;
  void moveIntoSnapshot();

  Address address_;
  std::map<const std::byte*, Block> used_;
  Blocks idle_;    // with memory behind them, the latest first
  Blocks hollow_;  // without
  int64_t idleBytes_ = 0;
  int64_t heldBytes_ = 0;  // used or idle
  int64_t fileBytes_ = 0;
  // The used blocks end to end, as they were at the latest fork. It stays until the heap is next
  // used, so that children forked in a row, such as a DataLoader's workers, share its pages.
  mutable std::span<std::byte> snapshot_;
};

// Pages that are allocated now cannot be missing later, which would be a SIGBUS.
bool allocatePages(int file, int64_t begin, int64_t end);
// Spares the first use its page faults. Older kernels refuse, which is harmless.
void mapPagesNow(std::byte* data, int64_t bytes);

}  // namespace adasum
