#pragma once

#include <vector>

#include "kernels/device.h"

namespace adasum {

// The layers of one dtype in a call, numbered element by element as if they lay end to end.
//
// A reduce-scatter's payload is a row of *chunks* of one length, one for each rank that gets a part
// of the result. Each chunk has a part of every layer, and layers() lists these parts.
class Payload {
 public:
  explicit Payload(DType dtype, int chunks = 1)
      : dtype_(dtype), elementSize_(sizeOf(dtype)), chunks_(chunks) {}

  void reserve(size_t layers) { layers_.reserve(layers); }
  void addLayer(std::byte* data, int64_t count);

  DType dtype() const { return dtype_; }
  int64_t size() const { return size_; }
  int64_t bytes(int64_t elements) const { return elements * elementSize_; }
  std::span<const Segment> layers() const { return layers_; }
  int chunks() const { return chunks_; }
  int64_t layersInChunk() const { return std::ssize(layers_) / chunks_; }

  // The numbers of the chunks that `range` touches, or else of the first one.
  Range chunksIn(Range range) const;
  // The numbers of the layers that `range` touches.
  Range layersIn(Range range) const;
  // The part of `range` in each of `layers`, even if empty, numbered from the start of the range.
  std::vector<Segment> segments(Range range, Range layers) const;

  // Where `range` lies, or null if it is not in one piece.
  std::byte* find(Range range) const;

  // Appends the copies that bring `range` to, or back from, the one piece at `flat`.
  void gather(Range range, std::byte* flat, std::vector<Copy>& copies) const;
  void scatter(Range range, const std::byte* flat, std::vector<Copy>& copies) const;

 private:
  std::byte* address(const Segment& segment, int64_t element) const;

  DType dtype_;
  int64_t elementSize_;
  int chunks_;
  int64_t size_ = 0;
  std::vector<Segment> layers_;
  std::vector<Segment> pieces_;  // the layers, joined where they touch in memory
};

}  // namespace adasum
