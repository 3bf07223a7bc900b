#include "collectives/stragglers.h"

#include <random>

#include "support/job.h"

namespace adasum::test {
namespace {

Waits delayedBy(int rank, uint32_t delay, uint32_t work = 100) {
  return {.lastRank = rank, .least = 0, .second = delay, .elapsed = work + delay};
}

}  // namespace

TEST_CASE("every rank learns who waited least, and by how much") {
  const int ranks = GENERATE(2, 3, 8, 9, 70);
  const Algorithm algorithm = GENERATE(Algorithm::Tree, Algorithm::Ring);
  Job job(ranks, DType::F32, {10});
  std::vector<Waits> heard(ranks);
  job.run([&](Context& context, const Payload&) {
    const int rank = context.transport.rank();
    const auto behind = static_cast<uint32_t>((rank + ranks - 1) % ranks);
    context.waits = {.lastRank = rank, .least = 7 + 500 * behind, .elapsed = 4'000'000U + rank};
    Schedule(algorithm, rank, job.nodes).agree(context, {});
    heard[rank] = context.waits;
  });
  for (const Waits& waits : heard) {
    REQUIRE(std::tuple(waits.lastRank, waits.least, waits.second, waits.elapsed) ==
            std::tuple(1, 7U, 507U, 4'000'000U + ranks - 1));
  }
}

TEST_CASE("a straggler is named after a healthy past and among noise, until it recovers") {
  Stragglers stragglers;
  for (int step = 0; step < 10'000; ++step) {
    stragglers.add(delayedBy(step % 4, 1));
  }
  stragglers.add(delayedBy(0, 3000));
  int steps = 0;
  for (; !stragglers.add(delayedBy(2, 500)); ++steps) {
    REQUIRE(steps < 20);
    for (int call = 0; call < 10; ++call) {
      stragglers.add(delayedBy(call % 2, 10, 0));
    }
  }
  REQUIRE(stragglers.straggler().rank == 2);
  REQUIRE(stragglers.straggler().waited == 0.5 * (steps + 1));
  for (int step = 0; step < 1000; ++step) {
    stragglers.add(delayedBy(2, 0));
  }
  REQUIRE(stragglers.straggler().rank == -1);
  REQUIRE(stragglers.secondsLost() == 0.5 * (steps + 1));
}

TEST_CASE("no rank is named for chance, for rare pauses, or for a small cost") {
  std::mt19937 random(GENERATE(1, 2, 3));  // NOLINT(bugprone-random-generator-seed)
  Stragglers byChance;
  Stragglers saving;
  Stragglers cheap;
  for (int step = 1; step <= 5000; ++step) {
    const int rank = static_cast<int>(random() % 4);
    REQUIRE_FALSE(byChance.add(delayedBy(rank, random() % 300)));
    REQUIRE_FALSE(saving.add(step % 500 == 0 ? delayedBy(0, 20'000) : delayedBy(rank, 6)));
    REQUIRE_FALSE(cheap.add(delayedBy(1, 8)));
  }
}

}  // namespace adasum::test
