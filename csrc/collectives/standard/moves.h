// The standard calls that only move bytes. No output overlaps an input, except for a rank's own
// input and its place in the output.
#pragma once

#include "collectives/standard/rounds.h"

namespace adasum {

// Each has a part for each rank, so this is also a gather or a scatter.
void allToAll(Rounds& rounds, std::span<const Bytes> inputs, std::span<const Bytes> outputs);

// These two bring each byte to each node once.
// For each of the `inputs` in turn, `outputs` has a part for each rank.
void allGather(Rounds& rounds, std::span<const Bytes> inputs, std::span<const Bytes> outputs);
void broadcast(Rounds& rounds, Bytes bytes, int root);

// Part `index` of `count` that cover `whole`. Small payloads have fewer parts that are not empty.
Bytes sliceOf(Bytes whole, int index, int count);

}  // namespace adasum
