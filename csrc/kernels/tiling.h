// Kernels cut segments into tiles, the unit of work of a CPU thread or a CUDA block. Cuts fall on
// multiples of the tile size and never depend on addresses or threads, so every sum has one order.
#pragma once

#include <vector>

#include "kernels/device.h"

namespace adasum {

inline constexpr int64_t kCpuTileBytes = 128 << 10;

// With many inputs less of each fits the shared buffers, and must still be work for several
// threads.
inline int64_t cpuTileBytes(int inputs) {
  return inputs <= 2 ? kCpuTileBytes : kCpuTileBytes / 4;
}

struct TiledSegment {
  Segment segment;
  int64_t firstTile;
};

struct Tile {
  int64_t segment;
  Range range;
};

struct Tiling {
  const TiledSegment* table;  // one entry more than there are segments
  int64_t segments;
  int64_t tileSize;

  ADASUM_SHARED Range tilesOf(int64_t segment) const {
    return {table[segment].firstTile, table[segment + 1].firstTile};
  }

  ADASUM_SHARED Tile locate(int64_t tile) const {
    int64_t low = 0;
    for (int64_t high = segments; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (table[middle].firstTile <= tile ? low : high) = middle;
    }
    return tileOf(low, tile);
  }

  ADASUM_SHARED Tile tileOf(int64_t segment, int64_t tile) const {
    const Range whole = table[segment].segment.range;
    const int64_t begin = (whole.begin / tileSize + tile - table[segment].firstTile) * tileSize;
    return {segment, whole & Range{begin, begin + tileSize}};
  }
};

// Fills the table of a Tiling and returns the number of tiles.
inline int64_t cutIntoTiles(std::span<const Segment> segments, int64_t tileSize,
                            std::vector<TiledSegment>& table) {
  table.clear();
  int64_t tiles = 0;
  for (const Segment& segment : segments) {
    table.push_back({segment, tiles});
    if (!segment.range.empty()) {
      tiles += ceilDiv(segment.range.end, tileSize) - segment.range.begin / tileSize;
    }
  }
  table.push_back({{}, tiles});
  return tiles;
}

}  // namespace adasum
