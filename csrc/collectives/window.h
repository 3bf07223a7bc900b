#pragma once

#include "collectives/context.h"
#include "collectives/payload.h"
#include "collectives/plan.h"

namespace adasum {

// Whether the transport has a window with room for a stage of all its ranks.
bool fitsWindow(Transport& transport);

// What reduceBySlices computes for a plan of this one stage, bit for bit, with kernels that read
// the other ranks' slices in shared memory. Needs no scratch memory for the payload.
void reduceInWindow(Context& context, const Stage& stage, const Payload& payload,
                    const Reduction& reduction);

}  // namespace adasum
