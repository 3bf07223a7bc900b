#pragma once

#include "collectives/context.h"
#include "collectives/payload.h"
#include "collectives/plan.h"

namespace adasum {

// Whether each input of the stage lies whole with one rank, and these ranks share buffers that are
// large enough. All of them get the same answer.
bool fitsSharedBuffers(Transport& transport, const Stage& stage);

// What messages would give for this stage, bit for bit, with kernels that read the other ranks'
// slices in shared memory. A last stage that spreads also brings them all the whole result. Needs
// no scratch memory for the payload.
void reduceInSharedBuffers(Context& context, const Stage& stage, const Payload& payload,
                           const Reduction& reduction);

}  // namespace adasum
