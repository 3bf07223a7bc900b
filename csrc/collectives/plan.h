// Who combines what, worked out once for a group.
//
// A *partial* is the result so far for a block of ranks. It is spread over its *holders*, each of
// which keeps its *share* in place in its own payload. A *stage* turns neighbouring partials into
// one, held by the stage's *owners*, and the *radix* is the most that it takes. A *level* is the
// partials that exist side by side. Nine ranks with a radix of 4:
//
//     level 0    0   1   2   3     4   5   6   7     8    each rank holds its whole input
//                └───┴─┬─┴───┘     └───┴─┬─┴───┘     │    two stages; a partial alone moves up
//     level 1         0-3               4-7          8    ranks 0-7 hold a quarter each
//                      └─────────────────┼───────────┘    the last stage
//     level 2                           0-8               each input's holders own a third
//
// Blocks are aligned and the radix is a power of two, so the stages add up to the same tree as
// pairing neighbours all the way.
#pragma once

#include <vector>

#include "kernels/types.h"

namespace adasum {

// Part `index` of `parts` equal ones.
struct Share {
  int rank;
  int64_t index;
  int64_t parts;

  Range of(int64_t elements) const;
};

// Shares that cover the payload, in order.
using Layout = std::vector<Share>;

// Empty if `rank` has no share.
Range rangeOf(const Layout& layout, int rank, int64_t elements);

std::vector<int> ranksOf(const Layout& layout);

struct Partial {
  Layout holders;
  int ranks;          // that went into it
  bool fresh = true;  // no Adasum has touched it yet
};

struct Stage {
  std::vector<Partial> inputs;  // a single one is only moved to fewer holders
  int own;                      // the input that this rank holds a share of
  Layout owners;
  bool insideNode;  // where Adasum takes the mean
  bool last;
};

// The stages that one rank takes part in.
using Plan = std::vector<Stage>;

// `radix` is the most inputs that a stage of Adasum takes: a power of two up to kMaxInputs.
Plan planTree(int rank, int size, int radix);

// `nodeOfRank` gives ranks of one node the same number.
Plan planHierarchy(int rank, const std::vector<int>& nodeOfRank, int radix);

}  // namespace adasum
