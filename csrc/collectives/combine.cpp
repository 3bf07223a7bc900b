#include "collectives/combine.h"

#include <algorithm>

#include "collectives/summary.h"
#include "kernels/gram.h"

namespace adasum {

Combination combinationOf(const Reduction& reduction, const Stage& stage) {
  const bool mean = reduction.op == Op::Average || (reduction.op == Op::Adasum && stage.takesMean);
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
  // All sharers have the same dot products, so only one counts them, until all need the total.
  const bool normalizes = reduction.mesh != nullptr;
  const bool counts = rank == stage.sharers[0] || (normalizes && stage.last);
  NormSums sums{counts ? reduction.norms : nullptr, 0, stage.last, normalizes};
  for (size_t i = 0; i < stage.inputs.size(); ++i) {
    sums.inputs |= stage.inputs[i].fresh ? 1U << i : 0;
  }
  return sums;
}

// First comes the layers' table. The room after it holds in turn the chunks' tables if there are
// several, the sharers' tables, and the coefficients.
GramTable reserveTable(Context& context, int64_t segments, int inputs, const LayerParts& parts) {
  const int64_t tableSize = segments / parts.chunks * gramSize(inputs);
  const int64_t sharers = std::min<int64_t>(std::ssize(parts.sharers), kMaxInputs);
  double* first = context.tables.reserve<double>((1 + std::max(sharers, parts.chunks)) * tableSize);
  return {parts.chunks > 1 ? first + tableSize : first, segments, inputs};
}

Combination solve(Context& context, const GramTable& ofSegments, const Combination& combination,
                  const NormSums& sums, const LayerParts& parts) {
  GramTable table{ofSegments.records, ofSegments.segments / parts.chunks, ofSegments.inputs};
  const int64_t tableSize = table.segments * gramSize(table.inputs);
  if (parts.chunks > 1) {
    table.records -= tableSize;
    context.device.sumTables(ofSegments.records, static_cast<int>(parts.chunks), table);
  }
  double* spare = table.records + tableSize;
  auto* spareBytes = reinterpret_cast<std::byte*>(spare);
  if (parts.sharers.size() > 1) {
    allReduceSummary(
        context, parts.sharers,
        {reinterpret_cast<std::byte*>(table.records), tableSize * int64_t{sizeof(double)},
         spareBytes, [&](int count) { context.device.sumTables(spare, count, table); }});
  }
  context.device.coefficients(table, combination, spare, sums);

  const int64_t rowsBytes = table.segments * table.inputs * int64_t{sizeof(double)};
  std::vector<Copy> toOtherChunks;
  for (int64_t chunk = 1; chunk < parts.chunks; ++chunk) {
    toOtherChunks.push_back({spareBytes + chunk * rowsBytes, spareBytes, rowsBytes});
  }
  context.device.copy(toOtherChunks);
  return {.segmentWeights = spare, .scale = combination.scale};
}

void combine(Context& context, const Operands& operands, Combination combination,
             const NormSums& sums, const LayerParts& parts) {
  if (combination.needsDotProducts()) {
    const GramTable table =
        reserveTable(context, std::ssize(operands.segments), operands.count, parts);
    context.device.gram(operands, table);
    combination = solve(context, table, combination, sums, parts);
  }
  context.device.combine(operands, combination);
}

}  // namespace adasum
