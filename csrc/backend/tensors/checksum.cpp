#include "backend/tensors/checksum.h"

#include <atomic>

#include "backend/tensors/memory.h"
#include "backend/tensors/threads.h"
#include "kernels/cpu/loops.h"
#include "kernels/tiling.h"

namespace adasum {
namespace {

uint32_t checksumOfBytes(const std::byte* data, int64_t bytes, std::byte* copy) {
  static const Loops& loops = *supportedLoops().front();
  std::atomic<uint32_t> sum = 0;
  onTorchThreads(ceilDiv(bytes, kCpuTileBytes), [&](Range tiles) {
    const Range part{tiles.begin * kCpuTileBytes, std::min(tiles.end * kCpuTileBytes, bytes)};
    sum += loops.checksum(data, part, copy);
  });
  return sum;
}

}  // namespace

std::vector<uint32_t> checksums(const Tensors& tensors, const Tensors& copies) {
  checkHaveMemory(tensors);
  std::vector<uint32_t> sums;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor dense = tensors[i].resolve_conj().resolve_neg().contiguous();
    TORCH_INTERNAL_ASSERT(dense.is_cpu());
    std::byte* copy = nullptr;
    if (!copies.empty() && copies.at(i).is_contiguous()) {
      TORCH_INTERNAL_ASSERT(copies[i].is_cpu() && copies[i].nbytes() == dense.nbytes());
      copy = static_cast<std::byte*>(copies[i].data_ptr());
    } else if (!copies.empty()) {
      copies[i].copy_(tensors[i]);
    }
    sums.push_back(checksumOfBytes(static_cast<const std::byte*>(dense.const_data_ptr()),
                                   static_cast<int64_t>(dense.nbytes()), copy));
  }
  return sums;
}

}  // namespace adasum
