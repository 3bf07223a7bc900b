// Each rank's slice passes through the window in *pieces* that stay in cache. A pane is a ring of
// *slots*, one for each piece, and a slot has a *row* for every other rank, in which the pane's
// owner offers its input to that rank's piece. The result replaces the next rank's input, so a
// cache line goes there and back once. The second pass runs backwards, to start on the pieces that
// are still in their slots. Pieces are whole tiles, so their size does not change any sum's order.
#include "collectives/window.h"

#include <algorithm>

#include "collectives/combine.h"
#include "kernels/gram.h"
#include "kernels/tiling.h"

namespace adasum {
namespace {

constexpr int64_t kPieceBytes = 256 << 10;
// While one rank offers a piece, another may still combine the last and fetch the one before that.
constexpr int64_t kFewestSlots = 3;

int64_t pieceBytesIn(const Window& window, const Stage& stage) {
  const int64_t room = window.paneBytes() / kFewestSlots / (std::ssize(stage.inputs) - 1);
  return std::min(room / kCpuTileBytes * kCpuTileBytes, kPieceBytes);
}

// Ranks go here by the number of their input.
class Pieces {
 public:
  Pieces(Context& context, const Stage& stage, const Payload& payload)
      : device_(context.device),
        payload_(payload),
        own_(stage.own),
        inputs_(static_cast<int>(stage.inputs.size())),
        pieceBytes_(pieceBytesIn(*context.transport.window(), stage)),
        slots_(context.transport.window()->paneBytes() / pieceBytes_ / (inputs_ - 1)) {
    for (int i = 0; i < inputs_; ++i) {
      const int rank = stage.inputs[i].holders[0].rank;
      panes_[i] = context.transport.window()->pane(rank);
      slices_[i] = rangeOf(stage.owners, rank, payload.size());
      count_ = std::max(count_, ceilDiv(payload.bytes(slices_[i].size()), pieceBytes_));
    }
  }

  int64_t count() const { return count_; }
  // Whether the piece is still in its slot once all have been offered.
  bool stays(int64_t piece) const { return piece >= count_ - slots_; }

  void offer(int64_t piece) {
    copyForOthers([&](int i) { payload_.gather(range(i, piece), row(own_, i, piece), copies_); });
  }

  void fetchResults(int64_t piece) {
    copyForOthers([&](int i) { payload_.scatter(range(i, piece), result(i, piece), copies_); });
  }

  std::byte* result(int of, int64_t piece) const { return row((of + 1) % inputs_, of, piece); }

  // The layers that this rank's piece touches, and its inputs.
  std::pair<Range, Operands> operands(int64_t piece) {
    const Range own = range(own_, piece);
    const Range layers = payload_.layersIn(own);
    segments_ = payload_.segments(own, layers);
    Operands operands{payload_.dtype(), inputs_, own_, {}, segments_};
    for (int i = 0; i < inputs_; ++i) {
      operands.others[i] = i == own_ ? nullptr : row(i, own_, piece);
    }
    return {layers, operands};
  }

 private:
  template <class Append>
  void copyForOthers(const Append& append) {
    copies_.clear();
    for (int step = 1; step < inputs_; ++step) {
      append((own_ + step) % inputs_);
    }
    device_.copy(copies_);
  }

  std::byte* row(int from, int to, int64_t piece) const {
    const int64_t row = piece % slots_ * (inputs_ - 1) + (to < from ? to : to - 1);
    return panes_[from] + row * pieceBytes_;
  }

  Range range(int of, int64_t piece) const {
    const int64_t size = pieceBytes_ / payload_.bytes(1);
    const int64_t begin = slices_[of].begin + piece * size;
    return slices_[of] & Range{begin, begin + size};
  }

  Device& device_;
  const Payload& payload_;
  int own_;
  int inputs_;
  int64_t pieceBytes_;
  int64_t slots_;
  int64_t count_ = 0;
  std::array<std::byte*, kMaxInputs> panes_{};
  std::array<Range, kMaxInputs> slices_;
  std::vector<Copy> copies_;
  std::vector<Segment> segments_;
};

}  // namespace

bool fitsWindow(Transport& transport, const Stage& stage) {
  Window* window = transport.window();
  return window != nullptr && stage.inputs.size() > 1 && pieceBytesIn(*window, stage) > 0 &&
         std::ranges::all_of(stage.inputs, [&](const Partial& input) {
           return input.holders.size() == 1 && window->pane(input.holders[0].rank) != nullptr;
         });
}

void reduceInWindow(Context& context, const Stage& stage, const Payload& payload,
                    const Reduction& reduction) {
  const int inputs = static_cast<int>(stage.inputs.size());
  const std::vector<int> ranks = ranksOf(stage.owners);
  Window& window = *context.transport.window();
  Pieces pieces(context, stage, payload);
  Combination combination = combinationOf(reduction, stage);
  const bool twoPasses = combination.op == Op::Adasum;

  if (twoPasses) {
    const GramTable table = reserveTable(context, std::ssize(payload.layers()), inputs, inputs);
    std::fill_n(table.records, table.segments * gramSize(inputs), 0);
    for (int64_t piece = 0; piece < pieces.count(); ++piece) {
      pieces.offer(piece);
      window.meet(ranks);
      const auto [layers, operands] = pieces.operands(piece);
      context.device.gram(
          operands, {table.records + layers.begin * gramSize(inputs), layers.size(), inputs, true});
    }
    combination = solve(context, table, combination,
                        tallyOf(reduction, stage, context.transport.rank()), ranks);
  }

  for (int64_t piece = pieces.count() - 1; piece >= -1; --piece) {
    if (piece >= 0 && !(twoPasses && pieces.stays(piece))) {
      pieces.offer(piece);
    }
    window.meet(ranks);
    if (stage.last) {
      pieces.fetchResults(piece + 1);
    }
    if (piece >= 0) {
      const auto [layers, operands] = pieces.operands(piece);
      Combination part = combination;
      part.segmentWeights += twoPasses ? layers.begin * inputs : 0;
      part.echo = stage.last ? pieces.result(stage.own, piece) : nullptr;
      context.device.combine(operands, part);
    }
  }
  window.meet(ranks);  // nobody may fill a pane again while another reads it
}

}  // namespace adasum
