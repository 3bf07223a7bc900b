#include "collectives/combine.h"

#include <algorithm>

#include "collectives/summary.h"
#include "kernels/gram.h"

namespace adasum {

Combination combinationOf(const Reduction& reduction, const Stage& stage) {
  const bool mean = reduction.op == Op::Average || (reduction.op == Op::Adasum && stage.insideNode);
  Combination combination{.op = mean ? Op::Sum : reduction.op,
                          .spreadsNaN = mean && reduction.op == Op::Adasum && stage.last};
  int ranks = 0;
  for (size_t i = 0; i < stage.inputs.size(); ++i) {
    const int merged = stage.inputs[i].ranks;
    combination.weights[i] = merged == 1 ? reduction.prescale : (mean ? merged : 1);
    ranks += merged;
  }
  combination.scale = (stage.last ? reduction.postscale : 1) / (mean ? ranks : 1);
  return combination;
}

NormSums normSumsOf(const Reduction& reduction, const Stage& stage, int rank) {
  // All owners have the same dot products, so only one counts them.
  NormSums sums{rank == stage.owners[0].rank ? reduction.norms : nullptr, 0, stage.last};
  for (size_t i = 0; i < stage.inputs.size(); ++i) {
    sums.inputs |= stage.inputs[i].fresh ? 1U << i : 0;
  }
  return sums;
}

// After the table come the sharers' tables, whose room the coefficients then take over.
GramTable reserveTable(Context& context, int64_t layers, int inputs, int64_t sharers) {
  const int64_t tables = 1 + std::clamp<int64_t>(sharers, 1, kMaxInputs);
  return {context.tables.reserve<double>(tables * layers * gramSize(inputs)), layers, inputs};
}

Combination solve(Context& context, const GramTable& table, const Combination& combination,
                  const NormSums& sums, std::span<const int> sharers) {
  const int64_t tableSize = table.segments * gramSize(table.inputs);
  double* spare = table.records + tableSize;
  if (sharers.size() > 1) {
    allReduceSummary(context, sharers,
                     {reinterpret_cast<std::byte*>(table.records),
                      tableSize * int64_t{sizeof(double)}, reinterpret_cast<std::byte*>(spare),
                      [&](int count) { context.device.sumTables(spare, count, table); }});
  }
  context.device.coefficients(table, combination, spare, sums);
  return {.segmentWeights = spare, .scale = combination.scale};
}

void combine(Context& context, const Operands& operands, Combination combination,
             const NormSums& sums, std::span<const int> sharers) {
  if (combination.needsDotProducts()) {
    const GramTable table =
        reserveTable(context, std::ssize(operands.segments), operands.count, std::ssize(sharers));
    context.device.gram(operands, table);
    combination = solve(context, table, combination, sums, sharers);
  }
  context.device.combine(operands, combination);
}

}  // namespace adasum
