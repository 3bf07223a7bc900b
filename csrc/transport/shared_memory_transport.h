#pragma once

#include <memory>
#include <vector>

#include "transport/shared_segment.h"

namespace adasum {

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

// A window and pipes in shared memory for the ranks of this host, and `remote` for the rest.
class SharedMemoryTransport final : public Transport, private Window {
 public:
  // `neighbours` has the rank in each seat.
  SharedMemoryTransport(std::shared_ptr<SharedSegment> segment, std::vector<int> neighbours,
                        std::shared_ptr<BackgroundTransport> remote);

  void exchange(Messages sends, Messages receives) override;
  Traits traits() const override { return {.interruptible = segment_->seats() == size()}; }
  Window* window() override { return this; }
  void disconnect() override;
  bool lost(int peer) override;

 private:
  struct Transfer;

  int64_t paneBytes() const override { return segment_->paneBytes(); }
  std::byte* pane(int rank) override;
  void meet(std::span<const int> ranks) override;

  void pump(std::vector<Transfer>& transfers);
  int64_t room(const Transfer& transfer) const;
  bool advance(Transfer& transfer);
  // `lagging` says whether a seat is among those that we wait for.
  void await(const std::function<bool()>& ready, const std::function<bool(int)>& lagging);

  std::shared_ptr<SharedSegment> segment_;
  std::vector<int> neighbours_;
  std::vector<int> seatOfRank_;  // -1 on other hosts
  std::shared_ptr<BackgroundTransport> remote_;
};

}  // namespace adasum
