#pragma once

#include <memory>
#include <vector>

#include "transport/shared_memory/segment.h"

namespace adasum {

// Buffers and pipes in shared memory for the ranks of this host, and `remote` for the rest.
class SharedMemoryTransport final : public Transport, private SharedBuffers {
 public:
  // `neighbours` has the group's rank for each local rank.
  SharedMemoryTransport(std::shared_ptr<SharedSegment> segment, std::vector<int> neighbours,
                        std::shared_ptr<BackgroundTransport> remote);

  void exchange(Messages sends, Messages receives) override;
  Traits traits() const override;
  SharedBuffers* sharedBuffers() override { return hasMemory() ? this : nullptr; }
  void disconnect() override;
  bool lost(int peer) override;

 private:
  enum class Memory : uint8_t { NotYet, Allocated, TooLittle };
  struct Transfer;

  int64_t bufferBytes() const override { return segment_->bufferBytes(); }
  std::byte* bufferOf(int rank) override;
  void barrier(std::span<const int> ranks) override;

  // Allocates it on first use. Without it, everything goes to `remote`.
  bool hasMemory();
  void pump(std::vector<Transfer>& transfers);
  int64_t room(const Transfer& transfer) const;
  bool advance(Transfer& transfer);
  // `lagging` says whether a local rank is among those that we wait for.
  void await(const std::function<bool()>& ready, const std::function<bool(int)>& lagging);

  std::shared_ptr<SharedSegment> segment_;
  std::vector<int> neighbours_;
  std::vector<int> localRankOf_;  // -1 on other hosts
  std::shared_ptr<BackgroundTransport> remote_;
  std::atomic<Memory> memory_ = Memory::NotYet;
};

}  // namespace adasum
