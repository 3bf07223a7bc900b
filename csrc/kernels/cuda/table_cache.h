#pragma once

#include <string>
#include <unordered_map>

#include "kernels/cuda/cuda_device.h"

namespace adasum {

// Keeps tables on the device by their contents. Each step of training has the same buckets as the
// last, and so uploads nothing.
class TableCache {
 public:
  explicit TableCache(CudaRuntime& runtime) : runtime_(runtime) {}

  // Before a launch's first table, since it may release the others.
  void makeRoom() {
    if (bytes_ > kMostBytes) {
      tables_.clear();
      bytes_ = 0;
    }
  }

  const std::byte* onDevice(std::span<const std::byte> table) {
    std::string key(reinterpret_cast<const char*>(table.data()), table.size());
    if (const auto found = tables_.find(key); found != tables_.end()) {
      return found->second.get();
    }
    bytes_ += roundUp(std::ssize(table), kSmallestBlock);
    return tables_.emplace(std::move(key), runtime_.upload(table)).first->second.get();
  }

 private:
  static constexpr int64_t kMostBytes = 4 << 20;
  static constexpr int64_t kSmallestBlock = 512;  // of torch's allocator

  CudaRuntime& runtime_;
  std::unordered_map<std::string, std::shared_ptr<std::byte>> tables_;
  int64_t bytes_ = 0;
};

}  // namespace adasum
