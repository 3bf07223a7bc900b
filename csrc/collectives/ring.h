#pragma once

#include "collectives/context.h"
#include "collectives/payload.h"

namespace adasum {

// Adasum folded in rank order, with every message going to the next rank. Needs 2 ranks or more.
void reduceOnRing(Context& context, const Payload& payload, const Reduction& reduction,
                  int64_t chunkBytes = int64_t{2} << 20);

}  // namespace adasum
