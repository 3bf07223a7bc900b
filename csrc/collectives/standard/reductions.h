// The standard reductions, in host memory. Inside a node, all inputs are folded at once in rank
// order, and then the nodes' results in node order. So each byte leaves each node once.
#pragma once

#include "collectives/standard/rounds.h"

namespace adasum {

struct Fold {
  DType dtype;
  Op op;  // any but Adasum, and Average only on floating types
};

// `inputs` has a part for each rank. Only this rank's own may be the `output`, or overlap it.
void reduceScatter(Rounds& rounds, Fold fold, std::span<const Bytes> inputs, Bytes output);
// Only the root's bytes change.
void reduce(Rounds& rounds, Fold fold, Bytes bytes, int root);
// Every allreduce on the host comes here, grouped or standard, and Adasum too.
void allReduce(Rounds& rounds, const Payload& payload, const Reduction& reduction);

// As one layer.
Payload payloadOf(DType dtype, Bytes bytes);

}  // namespace adasum
