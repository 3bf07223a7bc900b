// Shared memory between some of the threads that play ranks.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <future>
#include <numeric>

#include "transport/shared_memory/shared_memory_transport.h"

namespace adasum::test {

struct Remote final : BackgroundTransport {
  explicit Remote(Transport& inner)
      : BackgroundTransport(inner.rank(), inner.size()), inner(inner) {}

  void exchangeWhile(Messages sends, Messages receives,
                     const std::function<void()>& meanwhile) override {
    auto moving = std::async(std::launch::async, [&] { inner.exchange(sends, receives); });
    meanwhile();
    moving.get();
  }

  Transport& inner;
};

// The first `sharers` ranks share a host.
class Host {
 public:
  Host(int sharers, int64_t bytesPerRank)
      : file_(memfd_create("test", 0)), bytesPerRank_(bytesPerRank), neighbours_(sharers) {
    std::iota(neighbours_.begin(), neighbours_.end(), 0);
  }
  ~Host() { close(file_); }

  std::shared_ptr<Transport> join(Transport& inner) const {
    auto remote = std::make_shared<Remote>(inner);
    const int sharers = static_cast<int>(neighbours_.size());
    if (inner.rank() >= sharers) {
      return remote;
    }
    return std::make_shared<SharedMemoryTransport>(
        std::make_shared<SharedSegment>(dup(file_), inner.rank(), sharers, bytesPerRank_),
        neighbours_, remote);
  }

 private:
  int file_;
  int64_t bytesPerRank_;
  std::vector<int> neighbours_;
};

}  // namespace adasum::test
