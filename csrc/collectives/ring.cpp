// The payload travels in *chunks* over 2(N-1) *hops*: hop h leads from rank h mod N to the next.
// The first N-1 hops carry the fold so far and the rest carry the result, so a rank sends the
// payload at most twice. All ranks count the same *steps*, and a hop moves one chunk in each. Both
// ends post it in the same step, which is why sends that block until received cannot deadlock.
//
// A rank can only combine a layer that has arrived whole, so each of the first hops *lags* the one
// before by the most chunks that any layer touches. The result follows one step behind.
#include "collectives/ring.h"

#include <algorithm>

#include "collectives/combine.h"
#include "collectives/exchange.h"

namespace adasum {

void reduceOnRing(Context& context, const Payload& payload, const Reduction& reduction,
                  int64_t chunkBytes) {
  const int rank = context.transport.rank();
  const int ranks = context.transport.size();
  const int next = (rank + 1) % ranks;
  const int previous = (rank + ranks - 1) % ranks;
  const int hops = 2 * (ranks - 1);
  const int64_t chunkSize = chunkBytes / payload.bytes(1);

  int64_t lag = 1;
  for (const Segment& layer : payload.layers()) {
    lag = std::max(lag, ceilDiv(layer.range.end, chunkSize) - layer.range.begin / chunkSize);
  }
  const auto firstStep = [&](int hop) {
    return std::min(hop, ranks - 1) * lag + std::max(0, hop - (ranks - 1));
  };
  const auto chunk = [&](int hop, int64_t step) {
    const int64_t begin = (step - firstStep(hop)) * chunkSize;
    return hop < hops ? Range{begin, begin + chunkSize} & Range{0, payload.size()} : Range{};
  };

  std::byte* inbox = rank > 0 ? context.inbox.reserve(payload.bytes(payload.size())) : nullptr;
  const Combination combination{.op = Op::Adasum,
                                .weights = {rank == 1 ? reduction.prescale : 1, reduction.prescale},
                                .scale = next == 0 ? reduction.postscale : 1};
  std::span<const Segment> waiting = payload.layers();

  const int64_t steps = firstStep(hops - 1) + ceilDiv(payload.size(), chunkSize);
  for (int64_t step = 0; step < steps; ++step) {
    const Range fold = rank > 0 ? chunk(previous, step) : Range{};
    Exchange exchange(context, payload);
    exchange.send(next, chunk(rank, step));
    exchange.send(next, chunk(rank + ranks, step));
    if (!fold.empty()) {
      exchange.receiveAside(previous, fold, inbox + payload.bytes(fold.begin));
    }
    exchange.receive(previous, chunk(rank + ranks - 1, step));
    exchange.run();

    if (fold.empty()) {
      continue;
    }
    const auto partial = std::ranges::find_if(
        waiting, [&](const Segment& layer) { return layer.range.end > fold.end; });
    if (partial != waiting.begin()) {
      const int64_t done = std::ssize(payload.layers()) - std::ssize(waiting);
      const NormSums sums{reduction.norms != nullptr ? reduction.norms + 2 * done : nullptr,
                          rank == 1 ? 0b11U : 0b10U, next == 0};
      combine(context, {payload.dtype(), 2, 1, {inbox}, {waiting.begin(), partial}}, combination,
              sums);
      waiting = {partial, waiting.end()};
    }
  }
}

}  // namespace adasum
