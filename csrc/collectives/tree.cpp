#include "collectives/tree.h"

#include <algorithm>

#include "collectives/combine.h"
#include "collectives/exchange.h"
#include "collectives/shared_stage.h"

namespace adasum {
namespace {

// Brings the owners their slice of every input, and combines them there.
void reduceStage(Context& context, const Stage& stage, const Payload& payload,
                 const Reduction& reduction) {
  const int rank = context.transport.rank();
  const int inputs = static_cast<int>(stage.inputs.size());
  const Range held = rangeOf(stage.inputs[stage.own].holders, rank, payload);
  const Range slice = rangeOf(stage.owners, rank, payload);
  const Range chunks = payload.chunksIn(slice);
  const int64_t layers = payload.layersInChunk();
  const std::vector<Segment> segments =
      payload.segments(slice, {chunks.begin * layers, chunks.end * layers});
  Operands operands{payload.dtype(), inputs, stage.own, {}, segments};

  Exchange exchange(context, payload);
  for (const Share& owner : stage.owners) {
    exchange.send(owner.rank, held & owner.of(payload));
  }
  const int64_t rowBytes = payload.bytes(roundUp(slice.size(), kSliceAlignment));
  std::byte* row = context.inbox.reserve((inputs - 1) * rowBytes);
  for (int i = 0; i < inputs; ++i) {
    for (const Share& holder : stage.inputs[i].holders) {
      const Range part = slice & holder.of(payload);
      if (i == stage.own) {
        exchange.receive(holder.rank, part);
      } else if (!part.empty()) {
        exchange.receiveAside(holder.rank, part, row + payload.bytes(part.begin - slice.begin));
      }
    }
    if (i != stage.own) {
      operands.others[i] = row;
      row += rowBytes;
    }
  }
  exchange.run();

  if (inputs > 1 && std::ranges::count(stage.owners, rank, &Share::rank) > 0) {
    combine(context, operands, combinationOf(reduction, stage), normSumsOf(reduction, stage, rank),
            {stage.sharers, chunks.size()});
  }
}

// Returns the result from the owners to the holders of every input.
void spreadStage(Context& context, const Stage& stage, const Payload& payload) {
  const int rank = context.transport.rank();
  const Range held = rangeOf(stage.inputs[stage.own].holders, rank, payload);
  const Range slice = rangeOf(stage.owners, rank, payload);

  Exchange exchange(context, payload);
  for (const Partial& input : stage.inputs) {
    for (const Share& holder : input.holders) {
      exchange.send(holder.rank, slice & holder.of(payload));
    }
  }
  for (const Share& owner : stage.owners) {
    exchange.receive(owner.rank, held & owner.of(payload));
  }
  exchange.run();
}

}  // namespace

void reduceStages(Context& context, std::span<const Stage> stages, const Payload& payload,
                  const Reduction& reduction) {
  for (const Stage& stage : stages) {
    const auto reduce =
        fitsSharedBuffers(context.transport, stage) ? reduceInSharedBuffers : reduceStage;
    reduce(context, stage, payload, reduction);
  }
}

void spreadStages(Context& context, const Plan& plan, const Payload& payload) {
  std::for_each(plan.rbegin(), plan.rend(), [&](const Stage& stage) {
    if (stage.spreads && !(stage.last && fitsSharedBuffers(context.transport, stage))) {
      spreadStage(context, stage, payload);
    }
  });
}

void reduceBySlices(Context& context, const Plan& plan, const Payload& payload,
                    const Reduction& reduction) {
  reduceStages(context, plan, payload, reduction);
  spreadStages(context, plan, payload);
}

Arrivals gatherWhole(Context& context, const Payload& payload) {
  const int ranks = context.transport.size();
  const Range whole{0, payload.size()};
  const int64_t rowBytes = payload.bytes(roundUp(whole.size(), kSliceAlignment));
  std::byte* row = context.inbox.reserve((ranks - 1) * rowBytes);
  Arrivals arrivals{};
  Exchange exchange(context, payload);
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer != context.transport.rank()) {
      exchange.send(peer, whole);
      exchange.receiveAside(peer, whole, row);
      arrivals[peer] = row;
      row += rowBytes;
    }
  }
  exchange.run();
  return arrivals;
}

void reduceWhole(Context& context, const Stage& stage, const Payload& payload,
                 const Reduction& reduction, const Arrivals& arrivals) {
  Operands operands{
      payload.dtype(), static_cast<int>(stage.inputs.size()), stage.own, {}, payload.layers()};
  for (int i = 0; i < operands.count; ++i) {
    operands.others[i] = arrivals[stage.inputs[i].holders[0].rank];
  }
  combine(context, operands, combinationOf(reduction, stage),
          normSumsOf(reduction, stage, context.transport.rank()));
}

}  // namespace adasum
