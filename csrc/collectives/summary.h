// An allreduce for a few bytes, such as Gram records: one round for up to kMaxInputs ranks, and a
// tree of leaders above that. All ranks merge the same values in the same order.
#pragma once

#include <functional>

#include "collectives/context.h"

namespace adasum {

struct Summary {
  std::byte* value;  // this rank's on entry, everyone's on return
  int64_t bytes;
  std::byte* slots;                      // room for a value from min(ranks, kMaxInputs) ranks
  std::function<void(int count)> merge;  // of the first `count` slots, into `value`
};

void allReduceSummary(Context& context, std::span<const int> ranks, const Summary& summary);

}  // namespace adasum
