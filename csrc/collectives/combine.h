#pragma once

#include "collectives/context.h"
#include "collectives/plan.h"

namespace adasum {

// What a stage computes: `reduction`, with its scales and any mean folded into the weights. Its op
// is Adasum or one that the kernels take.
Combination combinationOf(const Reduction& reduction, const Stage& stage);

// What `rank` adds to the reduction's norms in this stage.
NormSums normSumsOf(const Reduction& reduction, const Stage& stage, int rank);

// Replaces this rank's input with the combination of all of `operands`. For Adasum, `sharers` are
// the ranks that hold the rest of the same layers, this one included; each of them must call too.
void combine(Context& context, const Operands& operands, Combination combination,
             const NormSums& sums, std::span<const int> sharers = {});

// The steps of combine(), for a schedule that takes its dot products piecemeal.
GramTable reserveTable(Context& context, int64_t layers, int inputs, int64_t sharers);
// Returns the weighted sum that `combination` comes to, given this rank's part of the dot products.
Combination solve(Context& context, const GramTable& table, const Combination& combination,
                  const NormSums& sums, std::span<const int> sharers);

}  // namespace adasum
