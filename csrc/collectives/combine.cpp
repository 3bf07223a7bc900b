#include "collectives/combine.h"

#include <algorithm>

#include "collectives/summary.h"
#include "kernels/gram.h"

namespace adasum {

Combination combinationOf(const Reduction& reduction, const Stage& stage) {
  const bool mean = reduction.op == Op::Average || (reduction.op == Op::Adasum && stage.insideNode);
  Combination combination{.op = mean ? Op::Sum : reduction.op};
  int ranks = 0;
  for (size_t i = 0; i < stage.inputs.size(); ++i) {
    const int merged = stage.inputs[i].ranks;
    combination.weights[i] = merged == 1 ? reduction.prescale : (mean ? merged : 1);
    ranks += merged;
  }
  combination.scale = (stage.last ? reduction.postscale : 1) / (mean ? ranks : 1);
  return combination;
}

Tally tallyOf(const Reduction& reduction, const Stage& stage, int rank) {
  // All owners have the same dot products, so only one counts them.
  Tally tally{rank == stage.owners[0].rank ? reduction.norms : nullptr, 0, stage.last};
  for (size_t i = 0; i < stage.inputs.size(); ++i) {
    tally.inputs |= stage.inputs[i].fresh ? 1U << i : 0;
  }
  return tally;
}

void combine(Context& context, const Operands& operands, Combination combination,
             const Tally& tally, std::span<const int> sharers) {
  Device& device = context.device;
  if (combination.op == Op::Adasum) {
    const int64_t layers = std::ssize(operands.segments);
    const int64_t tableSize = layers * gramSize(operands.count);
    const int64_t slots = std::min<int64_t>(std::ssize(sharers), kMaxInputs);
    // The table, then the sharers' tables, whose room the coefficients take over.
    const GramTable table{
        context.tables.reserve<double>((1 + std::max<int64_t>(slots, 1)) * tableSize), layers,
        operands.count};
    double* spare = table.records + tableSize;

    device.gram(operands, table);
    if (slots > 1) {
      allReduceSummary(context, sharers,
                       {reinterpret_cast<std::byte*>(table.records),
                        tableSize * int64_t{sizeof(double)}, reinterpret_cast<std::byte*>(spare),
                        [&](int count) { device.sumTables(spare, count, table); }});
    }
    device.coefficients(table, combination.weights, spare, tally);
    combination.op = Op::Sum;
    combination.segmentWeights = spare;
  }
  device.combine(operands, combination);
}

}  // namespace adasum
