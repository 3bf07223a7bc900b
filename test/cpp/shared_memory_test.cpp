#include "support/host.h"
#include "support/job.h"

namespace adasum::test {
namespace {

// Twice over, so that what one call leaves in the buffers meets the next.
void expectBitsOfMessages(Job& job, int sharers, int64_t bytesPerRank, Algorithm algorithm, Op op) {
  auto data = job.data;
  job.run(algorithm, {op});
  job.run(algorithm, {op});

  const Host host(sharers, bytesPerRank);
  ThreadNetwork(job.network.size()).run([&](Transport& inner) {
    const auto transport = host.join(inner);
    CpuDevice device;
    Context context(*transport, device);
    Payload payload(job.dtype);
    for (Array& layer : data[inner.rank()]) {
      payload.addLayer(layer.data(), layer.size());
    }
    const Schedule schedule(algorithm, inner.rank(), job.nodes);
    schedule.agreeAndReduce(context, {}, {&payload, 1}, {op});
    schedule.reduce(context, payload, {op});
  });
  for (size_t rank = 0; rank < data.size(); ++rank) {
    REQUIRE(std::ranges::equal(data[rank], job.data[rank], {}, &Array::bits, &Array::bits));
  }
}

}  // namespace

TEST_CASE("shared memory of any size gives the bits that messages give") {
  const auto [ranks, sharers] = GENERATE(table<int, int>({{2, 2}, {3, 3}, {8, 8}, {9, 9}, {5, 3}}));
  const int64_t bytesPerRank = GENERATE(500, 9000, 1 << 20, 5 << 20);
  const auto [algorithm, op] = GENERATE(table<Algorithm, Op>({{Algorithm::Tree, Op::Adasum},
                                                              {Algorithm::Tree, Op::Average},
                                                              {Algorithm::Ring, Op::Adasum}}));
  CAPTURE(ranks, sharers, bytesPerRank, algorithm, op);
  // The smallest pipes hold one cache line. The payload is still too large to be attached.
  const int64_t length = 120000 / (bytesPerRank < 1 << 20 ? ranks - 1 : 1);
  Job job(ranks, DType::F32, {5, 0, length + 1, 1, 0, 64, length / 4, 0});
  expectBitsOfMessages(job, sharers, bytesPerRank, algorithm, op);
}

TEST_CASE("so it does where the pieces go round the slots several times") {
  const int ranks = GENERATE(2, 3);
  const Op op = GENERATE(Op::Adasum, Op::Max);
  CAPTURE(ranks, op);
  Job job(ranks, DType::F64, {7, 500001, 0, 900});
  expectBitsOfMessages(job, ranks, (ranks - 1) * (500 << 10), Algorithm::Tree, op);
  Job narrow(ranks, DType::F32, {7, 700001, 0, 900});
  expectBitsOfMessages(narrow, ranks, (ranks - 1) * (500 << 10), Algorithm::Tree, op);
}

TEST_CASE("so it does where only some stages lie inside the host") {
  std::mt19937 random(GENERATE(range(0, 24)));
  const int ranks = 3 + static_cast<int>(random() % 16);
  const int sharers = 2 + static_cast<int>(random() % (ranks - 1));
  const auto algorithm = random() % 2 == 0 ? Algorithm::Tree : Algorithm::Hierarchical;
  Job job(ranks, random() % 2 == 0 ? DType::F64 : DType::BF16, {3, 0, 25001, 64});
  std::ranges::generate(job.nodes,
                        [&, rank = 0]() mutable { return std::max(0, ++rank - sharers); });
  CAPTURE(ranks, sharers, algorithm, job.dtype);
  expectBitsOfMessages(job, sharers, 4 << 20, algorithm, Op::Adasum);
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
      transport->setWaitLimits({std::chrono::milliseconds(milliseconds)});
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
  REQUIRE(errors.size() == 2);
  CHECK(errors[0].starts_with("timed out after 20 ms waiting for rank 1;"));
  CHECK(errors[1] == "rank 1 has died or disconnected");
}

}  // namespace adasum::test
