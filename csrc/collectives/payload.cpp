#include "collectives/payload.h"

#include <algorithm>

namespace adasum {

void Payload::addLayer(std::byte* data, int64_t count) {
  const Segment layer{data, {size_, size_ + count}};
  layers_.push_back(layer);
  if (count == 0) {
    return;
  }
  if (!pieces_.empty() && address(pieces_.back(), size_) == data) {
    pieces_.back().range.end += count;
  } else {
    pieces_.push_back(layer);
  }
  size_ += count;
}

std::byte* Payload::address(const Segment& segment, int64_t element) const {
  return segment.own + bytes(element - segment.range.begin);
}

std::vector<Segment> Payload::segments(Range range) const {
  std::vector<Segment> segments(layers_.size());
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (const Range part = layers_[i].range & range; !part.empty()) {
      segments[i] = {address(layers_[i], part.begin),
                     {part.begin - range.begin, part.end - range.begin}};
    }
  }
  return segments;
}

std::span<const Segment> Payload::piecesOf(Range range) const {
  if (range.empty()) {
    return {};
  }
  const auto first = std::ranges::partition_point(
      pieces_, [&](const Segment& piece) { return piece.range.end <= range.begin; });
  const auto last = std::ranges::partition_point(
      pieces_, [&](const Segment& piece) { return piece.range.begin < range.end; });
  return {first, last};
}

std::byte* Payload::find(Range range) const {
  const auto pieces = piecesOf(range);
  return pieces.size() == 1 ? address(pieces[0], range.begin) : nullptr;
}

void Payload::gather(Range range, std::byte* flat, std::vector<Copy>& copies) const {
  for (const Segment& piece : piecesOf(range)) {
    const Range part = piece.range & range;
    copies.push_back(
        {flat + bytes(part.begin - range.begin), address(piece, part.begin), bytes(part.size())});
  }
}

void Payload::scatter(Range range, const std::byte* flat, std::vector<Copy>& copies) const {
  for (const Segment& piece : piecesOf(range)) {
    const Range part = piece.range & range;
    copies.push_back(
        {address(piece, part.begin), flat + bytes(part.begin - range.begin), bytes(part.size())});
  }
}

}  // namespace adasum
