// Where a stage's data lies on its way through the shared buffers. Ranks go here by the number of
// their input.
//
// Each rank owns a *slice* of the payload, which is cut into *pieces* that stay in cache. A rank's
// buffer is a ring of *slots*, and piece p uses slot p modulo their number. A slot has a *row* for
// each other rank, which holds this rank's input to that rank's piece. On 3 ranks:
//
//                      slot 0            slot 1            slot 2
//     rank 0's buffer  | for 1 | for 2 | | for 1 | for 2 | | for 1 | for 2 |
//     rank 1's buffer  | for 0 | for 2 | | for 0 | for 2 | | for 0 | for 2 |
//     rank 2's buffer  | for 0 | for 1 | | for 0 | for 1 | | for 0 | for 1 |
#pragma once

#include <algorithm>

#include "collectives/payload.h"
#include "collectives/plan.h"
#include "kernels/tiling.h"
#include "transport/transport.h"

namespace adasum {

class Pieces {
 public:
  // Whole tiles, so that the size changes no sum's order. Zero if the buffers are too small.
  static int64_t bytesFor(const SharedBuffers& buffers, const Stage& stage, int threads = 1) {
    const int64_t room = buffers.bufferBytes() / kFewestSlots / (std::ssize(stage.inputs) - 1);
    // One thread does best on a piece that stays in its cache. Several need more to pay for waking.
    const int64_t tiles = threads == 1 ? 1 : kTilesPerThread * threads;
    return std::min(room / kCpuTileBytes, tiles) * kCpuTileBytes;
  }

  Pieces(SharedBuffers& buffers, const Stage& stage, const Payload& payload, int threads)
      : ranks_(static_cast<int>(stage.inputs.size())),
        bytes_(bytesFor(buffers, stage, threads)),
        length_(bytes_ / payload.bytes(1)),
        slots_(buffers.bufferBytes() / bytes_ / (ranks_ - 1)) {
    for (int i = 0; i < ranks_; ++i) {
      const int rank = stage.inputs[i].holders[0].rank;
      buffers_[i] = buffers.bufferOf(rank);
      slices_[i] = rangeOf(stage.owners, rank, payload);
      count_ = std::max(count_, ceilDiv(slices_[i].size(), length_));
    }
  }

  // Of the longest slice.
  int64_t count() const { return count_; }
  // Whether no later piece uses the same slot.
  bool lastInSlot(int64_t piece) const { return piece >= count_ - slots_; }

  // Empty beyond the end of the owner's slice.
  Range range(int owner, int64_t piece) const {
    const int64_t begin = slices_[owner].begin + piece * length_;
    return slices_[owner] & Range{begin, begin + length_};
  }

  std::byte* input(int from, int owner, int64_t piece) const {
    const int64_t row = piece % slots_ * (ranks_ - 1) + (owner < from ? owner : owner - 1);
    return buffers_[from] + row * bytes_;
  }

  // In place of the next rank's input, so that a cache line goes there and back only once.
  std::byte* result(int owner, int64_t piece) const {
    return input((owner + 1) % ranks_, owner, piece);
  }

 private:
  static constexpr int64_t kTilesPerThread = 2;
  // While one rank publishes a piece, another may still combine the last and collect the one
  // before.
  static constexpr int64_t kFewestSlots = 3;

  int ranks_;
  int64_t bytes_;
  int64_t length_;
  int64_t slots_;
  int64_t count_ = 0;
  std::array<std::byte*, kMaxInputs> buffers_{};
  std::array<Range, kMaxInputs> slices_;
};

}  // namespace adasum
