#include "collectives/payload.h"

#include <algorithm>

namespace adasum {

namespace {

std::span<const Segment> touching(std::span<const Segment> segments, Range range) {
  if (range.empty()) {
    return segments.first(0);
  }
  const auto first = std::ranges::partition_point(
      segments, [&](const Segment& each) { return each.range.end <= range.begin; });
  const auto last = std::ranges::partition_point(
      segments, [&](const Segment& each) { return each.range.begin < range.end; });
  return {first, last};
}

}  // namespace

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

Range Payload::chunksIn(Range range) const {
  const int64_t length = size_ / chunks_;
  return range.empty() ? Range{0, 1} : Range{range.begin / length, ceilDiv(range.end, length)};
}

Range Payload::layersIn(Range range) const {
  const auto touched = touching(layers_, range);
  const int64_t first = touched.data() - layers_.data();
  return {first, first + std::ssize(touched)};
}

std::vector<Segment> Payload::segments(Range range, Range layers) const {
  std::vector<Segment> segments(layers.size());
  for (int64_t i = 0; i < layers.size(); ++i) {
    const Segment& layer = layers_[layers.begin + i];
    if (const Range part = layer.range & range; !part.empty()) {
      segments[i] = {address(layer, part.begin),
                     {part.begin - range.begin, part.end - range.begin}};
    }
  }
  return segments;
}

std::byte* Payload::find(Range range) const {
  const auto pieces = touching(pieces_, range);
  return pieces.size() == 1 ? address(pieces[0], range.begin) : nullptr;
}

void Payload::gather(Range range, std::byte* flat, std::vector<Copy>& copies) const {
  for (const Segment& piece : touching(pieces_, range)) {
    const Range part = piece.range & range;
    copies.push_back(
        {flat + bytes(part.begin - range.begin), address(piece, part.begin), bytes(part.size())});
  }
}

void Payload::scatter(Range range, const std::byte* flat, std::vector<Copy>& copies) const {
  for (const Segment& piece : touching(pieces_, range)) {
    const Range part = piece.range & range;
    copies.push_back(
        {address(piece, part.begin), flat + bytes(part.begin - range.begin), bytes(part.size())});
  }
}

}  // namespace adasum
