#pragma once

#include <functional>
#include <vector>

#include "kernels/cpu/loops.h"
#include "kernels/device.h"
#include "kernels/tiling.h"

namespace adasum {

// Runs `body` over pieces that cover [0, count), on as many threads as it likes.
using ParallelFor = std::function<void(int64_t count, const std::function<void(Range)>& body)>;

class CpuDevice final : public Device {
 public:
  // Without `parallelFor`, everything runs on the calling thread.
  explicit CpuDevice(ParallelFor parallelFor = {}, const Loops& loops = fastestLoops());

  bool favoursBatches() const override { return true; }
  std::shared_ptr<std::byte> allocate(int64_t bytes) override;
  void copy(std::span<const Copy> copies) override;
  void gram(const Operands& operands, const GramTable& result) override;
  void sumTables(const double* tables, int count, const GramTable& result) override;
  void coefficients(const GramTable& table, const Combination& combination, double* rows,
                    const NormSums& sums) override;
  void combine(const Operands& operands, const Combination& combination) override;

 private:
  Tiling cut(const Operands& operands);
  template <class Body>
  void forEachTile(const Operands& operands, const Tiling& tiling, const Body& body) const;
  void gramOfTile(const LoopInputs& inputs, double* record) const;

  ParallelFor parallelFor_;
  const Loops& loops_;
  std::vector<Copy> copyTiles_;
  std::vector<TiledSegment> table_;
  std::vector<double> tileRecords_;
};

}  // namespace adasum
