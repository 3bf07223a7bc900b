#include <sys/mman.h>
#include <unistd.h>

#include "support/job.h"
#include "transport/shared_memory_transport.h"

namespace adasum::test {
namespace {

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

// The first `seats` ranks share a host.
class Host {
 public:
  Host(int seats, int64_t bytes) : file_(memfd_create("test", 0)), neighbours_(seats) {
    REQUIRE(ftruncate(file_, bytes) == 0);
    std::iota(neighbours_.begin(), neighbours_.end(), 0);
  }
  ~Host() { close(file_); }

  std::shared_ptr<Transport> join(Transport& inner) const {
    auto remote = std::make_shared<Remote>(inner);
    const int seats = static_cast<int>(neighbours_.size());
    if (inner.rank() >= seats) {
      return remote;
    }
    return std::make_shared<SharedMemoryTransport>(
        std::make_shared<SharedSegment>(dup(file_), inner.rank(), seats), neighbours_, remote);
  }

 private:
  int file_;
  std::vector<int> neighbours_;
};

}  // namespace

TEST_CASE("shared memory of any size gives the bits that messages give") {
  const auto [ranks, seats] = GENERATE(table<int, int>({{2, 2}, {3, 3}, {8, 8}, {9, 9}, {5, 3}}));
  const int64_t bytesPerSeat = GENERATE(9000, 1 << 20, 5 << 20);
  const auto [algorithm, op] = GENERATE(table<Algorithm, Op>({{Algorithm::Tree, Op::Adasum},
                                                              {Algorithm::Tree, Op::Average},
                                                              {Algorithm::Ring, Op::Adasum}}));

  CAPTURE(ranks, seats, bytesPerSeat, algorithm, op);
  const std::vector<int64_t> lengths{5, 0, 180001, 1, 0, 64, 30000, 0};
  Job expected(ranks, DType::F32, lengths);
  auto data = expected.data;
  expected.run(algorithm, {op});

  const Host host(seats, seats * bytesPerSeat);
  ThreadNetwork(ranks).run([&](Transport& inner) {
    const auto transport = host.join(inner);
    CpuDevice device;
    Context context(*transport, device);
    Payload payload(DType::F32);
    for (Array& layer : data[inner.rank()]) {
      payload.addLayer(layer.data(), layer.size());
    }
    Schedule(algorithm, inner.rank(), expected.nodes)
        .agreeAndReduce(context, {}, {&payload, 1}, {op});
  });
  for (int rank = 0; rank < ranks; ++rank) {
    REQUIRE(std::ranges::equal(data[rank], expected.data[rank], {}, &Array::bits, &Array::bits));
  }
}

TEST_CASE("a wait in shared memory ends when the peer leaves or time is up") {
  const Host host(2, 1 << 20);
  std::promise<void> timedOut;
  std::vector<std::string> errors;
  ThreadNetwork(2).run([&](Transport& inner) {
    const auto transport = host.join(inner);
    if (inner.rank() == 1) {
      timedOut.get_future().wait();
      return;
    }
    for (const int milliseconds : {20, 60000}) {
      transport->setPatience({std::chrono::milliseconds(milliseconds)});
      try {
        std::byte byte{};
        transport->exchange({}, std::array{Message{1, &byte, 1}});
      } catch (const std::runtime_error& error) {
        errors.emplace_back(error.what());
      }
      if (errors.size() == 1) {
        timedOut.set_value();
      }
    }
  });
  REQUIRE(errors == std::vector<std::string>{"timed out after 20 ms waiting for rank 1",
                                             "rank 1 has died or disconnected"});
}

}  // namespace adasum::test
