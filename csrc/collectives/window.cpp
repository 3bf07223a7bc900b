// Each rank's slice passes through the window in *pieces* that stay in cache. A pane has a *row*
// for each rank: in the others' rows a rank offers its input to their piece, and in its own row it
// offers its latest result. Offering a piece again for the second pass is cheaper than keeping it
// in main memory. Pieces are whole tiles, so their size does not change any sum's order.
#include "collectives/window.h"

#include <algorithm>

#include "collectives/combine.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/gram.h"

namespace adasum {
namespace {

constexpr int64_t kPieceBytes = 256 << 10;
constexpr int64_t kWidestTile = kCpuTileSize * sizeof(double);

class Pass {
 public:
  Pass(Context& context, const Stage& stage, const Payload& payload)
      : device_(context.device),
        window_(*context.transport.window()),
        payload_(payload),
        rank_(context.transport.rank()),
        ranks_(context.transport.size()) {
    int64_t longest = 0;
    for (int rank = 0; rank < ranks_; ++rank) {
      slices_[rank] = rangeOf(stage.owners, rank, payload.size());
      longest = std::max(longest, slices_[rank].size());
    }
    const auto room = [&](int rows) {
      return window_.paneBytes() / rows / kWidestTile * kWidestTile;
    };
    // A single piece never shares a pane with a result, which frees one row's room.
    single_ = payload.bytes(longest) <= room(ranks_ - 1);
    rowBytes_ = single_ ? room(ranks_ - 1) : std::min(room(ranks_), kPieceBytes);
    pieceSize_ = rowBytes_ / payload.bytes(1);
    pieces_ = ceilDiv(longest, pieceSize_);
  }

  int64_t pieces() const { return pieces_; }

  // Offers the inputs of piece `input` and the result of piece `result`, and fetches the others'
  // results. Either may be out of range.
  void swap(int64_t input, int64_t result) {
    copies_.clear();
    for (int rank = 0; rank < ranks_; ++rank) {
      payload_.gather(piece(rank, rank == rank_ ? result : input),
                      window_.pane() + row(rank_, rank), copies_);
    }
    device_.copy(copies_);
    window_.publish();
    copies_.clear();
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank != rank_) {
        payload_.scatter(piece(rank, result), window_.published(rank) + row(rank, rank), copies_);
      }
    }
    device_.copy(copies_);
  }

  // The layers that this rank's part of the piece touches, and its inputs, once swapped.
  std::pair<Range, Operands> operands(int64_t index) {
    const Range own = piece(rank_, index);
    const Range layers = payload_.layersIn(own);
    segments_ = payload_.segments(own, layers);
    Operands operands{payload_.dtype(), ranks_, rank_, {}, segments_};
    for (int rank = 0; rank < ranks_; ++rank) {
      operands.others[rank] = window_.published(rank) + row(rank, rank_);
    }
    return {layers, operands};
  }

 private:
  // Where `writer`'s pane has the row of `rank`.
  int64_t row(int writer, int rank) const {
    return (rank - writer - 1 + ranks_) % ranks_ % (single_ ? ranks_ - 1 : ranks_) * rowBytes_;
  }

  Range piece(int rank, int64_t index) const {
    const int64_t begin = slices_[rank].begin + index * pieceSize_;
    return slices_[rank] & Range{begin, begin + pieceSize_};
  }

  Device& device_;
  Window& window_;
  const Payload& payload_;
  int rank_;
  int ranks_;
  std::array<Range, kMaxInputs> slices_;
  bool single_;
  int64_t rowBytes_;
  int64_t pieceSize_;
  int64_t pieces_;
  std::vector<Copy> copies_;
  std::vector<Segment> segments_;
};

}  // namespace

bool fitsWindow(Transport& transport) {
  return transport.window() != nullptr &&
         transport.window()->paneBytes() >= transport.size() * kWidestTile;
}

void reduceInWindow(Context& context, const Stage& stage, const Payload& payload,
                    const Reduction& reduction) {
  const int ranks = context.transport.size();
  Pass pass(context, stage, payload);
  Combination combination = combinationOf(reduction, stage);
  bool offered = false;

  if (combination.op == Op::Adasum) {
    const GramTable table = reserveTable(context, std::ssize(payload.layers()), ranks, ranks);
    std::fill_n(table.records, table.segments * gramSize(ranks), 0);
    for (int64_t piece = 0; piece < pass.pieces(); ++piece) {
      pass.swap(piece, -1);
      const auto [layers, operands] = pass.operands(piece);
      context.device.gram(
          operands, {table.records + layers.begin * gramSize(ranks), layers.size(), ranks, true});
    }
    offered = pass.pieces() == 1;
    combination = solve(context, table, combination,
                        tallyOf(reduction, stage, context.transport.rank()), ranksOf(stage.owners));
  }

  for (int64_t piece = 0; piece < pass.pieces(); ++piece) {
    if (!offered) {
      pass.swap(piece, piece - 1);
    }
    const auto [layers, operands] = pass.operands(piece);
    Combination part = combination;
    part.segmentWeights += part.segmentWeights != nullptr ? layers.begin * ranks : 0;
    context.device.combine(operands, part);
  }
  pass.swap(-1, pass.pieces() - 1);
}

}  // namespace adasum
