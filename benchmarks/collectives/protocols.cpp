// What the shared buffers (csrc/collectives/shared_stage.cpp) buy over messages, which all other
// calls in shared memory use: `make protocols`. Two threads play the ranks.
#include <algorithm>
#include <cstdio>

#include "collectives/standard/moves.h"
#include "collectives/standard/reductions.h"
#include "kernels/cpu/cpu_device.h"
#include "support/host.h"
#include "support/thread_network.h"

namespace adasum::test {
namespace {

constexpr int kRanks = 2;
constexpr int kRounds = 41;

// The same transport, with its buffers hidden from the schedules.
struct OnlyMessages final : Transport {
  explicit OnlyMessages(Transport& inner) : Transport(inner.rank(), inner.size()), inner(inner) {}

  void exchange(Messages sends, Messages receives) override { inner.exchange(sends, receives); }
  Traits traits() const override { return inner.traits(); }

  Transport& inner;
};

// The median microseconds of each of `ways`, which take turns.
std::vector<double> timeInTurns(Context& context, const Schedule& schedule,
                                const std::vector<std::function<void()>>& ways,
                                std::span<float> values) {
  std::vector<std::vector<double>> samples(ways.size());
  for (size_t turn = 0; turn < kRounds * ways.size(); ++turn) {
    std::ranges::fill(values, 1.0F + static_cast<float>(context.transport.rank()));
    schedule.agree(context, {});
    const auto begin = Clock::now();
    ways[turn % ways.size()]();
    samples[turn % ways.size()].push_back(
        std::chrono::duration<double, std::micro>(Clock::now() - begin).count());
  }
  std::vector<double> medians;
  for (std::vector<double>& each : samples) {
    std::ranges::sort(each);
    medians.push_back(each[kRounds / 2]);
  }
  return medians;
}

void compare(Transport& transport, int64_t bytes, int layers) {
  OnlyMessages hidden(transport);
  CpuDevice cpu;
  Context buffers(transport, cpu);
  Context messages(hidden, cpu);
  const Schedule schedule(Algorithm::Tree, transport.rank(), std::vector(kRanks, 0));
  const Memory memory(2 * bytes, /*inHeap=*/false);
  Payload payload(DType::F32);
  for (int layer = 0; layer < layers; ++layer) {  // with gaps, as separate tensors have
    payload.addLayer(memory.bytes().data() + 2 * layer * (bytes / layers), bytes / layers / 4);
  }
  const auto reduce = [&](Context& context, Op op) {
    return [&, op] { schedule.agreeAndReduce(context, {}, payload, {op}); };
  };
  // The best that messages do, reading them in place. It serves only one flat tensor's sum.
  const auto inPlace = [&] {
    const Signature signature;
    const std::function<void()> agreed = [] {};
    const Bytes whole = memory.bytes().first(bytes);
    const std::array slices{sliceOf(whole, 0, kRanks), sliceOf(whole, 1, kRanks)};
    Rounds rounds(buffers, schedule, signature, agreed);
    reduceScatter(rounds, {DType::F32, Op::Sum}, slices, slices[transport.rank()]);
    allGather(rounds, {&slices[transport.rank()], 1}, slices);
  };
  const std::vector<double> times = timeInTurns(
      buffers, schedule,
      {reduce(buffers, Op::Adasum), reduce(messages, Op::Adasum), reduce(buffers, Op::Sum),
       layers == 1 ? std::function<void()>(inPlace) : reduce(messages, Op::Sum)},
      memory.as<float>());
  if (transport.rank() == 0) {
    std::printf("%8ld %6d %8.2f %8.2f\n", bytes >> 10, layers, times[1] / times[0],
                times[3] / times[2]);
  }
}

}  // namespace
}  // namespace adasum::test

int main() {
  using namespace adasum::test;
  std::puts(
      "Time with messages over time with the shared buffers\n     KiB layers   Adasum      SUM");
  const Host host(kRanks, adasum::SharedSegment::kBytesPerRank);
  ThreadNetwork(kRanks).run([&](adasum::Transport& inner) {
    const auto transport = host.join(inner);
    for (const int layers : {1, 128}) {
      for (const int64_t bytes : {256 << 10, 4 << 20, 32 << 20}) {
        compare(*transport, bytes, layers);
      }
    }
  });
}
