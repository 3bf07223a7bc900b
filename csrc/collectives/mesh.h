// How a group's ranks hold a model, for a reduction of its gradients.
//
// A *data-parallel group* is the ranks that have the same part of the model and different data.
// There is one, or under tensor parallelism one for each part. Payloads move only inside such a
// group, but dot products are added over all of them. A layer that each has whole is then counted
// once for each, which changes no coefficient.
//
// A *block* is neighbours in such a group whose mean is one input of Adasum. A *shard group* is
// neighbours that each end with one chunk of the result. Either size is a multiple of the other.
// With one shard, the last block may be short.
//
//     position        0   1   2   3   4   5   6   7
//     blocks of 2     └─┬─┘   └─┬─┘   └─┬─┘   └─┬─┘    means
//     4 shards          └───┬───┘       └───┬───┘      Adasum inside each shard group
//                           └───────┬───────┘          Adasum across them
//     ends with chunk 0   1   2   3   0   1   2   3
//
// With one shard this is an allreduce, and with one shard group a reduce-scatter.
#pragma once

#include "collectives/context.h"
#include "collectives/plan.h"

namespace adasum {

class Mesh {
 public:
  // `dpGroups` has every rank of the group once, and all its entries have one length.
  Mesh(int rank, const std::vector<std::vector<int>>& dpGroups, int shards, int block,
       MeshRule rule = MeshRule::Adasum);

  int ranks() const { return ranks_; }
  int shards() const { return shards_; }
  int block() const { return block_; }
  MeshRule rule() const { return rule_; }
  bool splitsLayers() const { return splitsLayers_; }

  const MeshPlan& plan(DType dtype) const { return routeFor(dtype).plan; }
  // The shards in the order that a payload must list their chunks: that of the ranks whose shares
  // they are, so that a finished chunk need not move.
  const std::vector<int>& chunkOrder(DType dtype) const { return routeFor(dtype).order; }
  // Once the stages have spread the result, brings each rank what it still lacks of its chunk.
  void deliverChunks(Context& context, const Payload& payload) const;

 private:
  struct Route {
    MeshPlan plan;
    std::vector<int> order;
    Layout chunks;  // who gets each
  };

  const Route& routeFor(DType dtype) const { return radixFor(dtype) == 2 ? inPairs_ : wide_; }
  Route route(int rank, const std::vector<std::vector<int>>& dpGroups, int radix) const;

  int ranks_;
  int shards_;
  int block_;
  MeshRule rule_;
  bool splitsLayers_;
  Route wide_;
  Route inPairs_;
};

}  // namespace adasum
