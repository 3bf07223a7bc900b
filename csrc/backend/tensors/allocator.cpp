#include "backend/tensors/allocator.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include "transport/shared_memory/heap.h"

namespace adasum {
namespace {

struct SharedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const auto release = [](void* data) {
      SharedHeap::ofProcess().release(static_cast<std::byte*>(data));
    };
    std::byte* data = SharedHeap::ofProcess().allocate(static_cast<int64_t>(bytes));
    return data != nullptr ? c10::DataPtr(data, data, release, at::kCPU)
                           : c10::GetCPUAllocator()->allocate(bytes);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

SharedAllocator& sharedAllocator() {
  static auto& allocator = *new SharedAllocator;  // storages point to it until the very end
  return allocator;
}

}  // namespace

at::Tensor emptyInSharedHeap(int64_t size, at::ScalarType type) {
  return at::detail::empty_generic({size}, &sharedAllocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), type, std::nullopt);
}

void moveToSharedHeap(const at::Tensor& tensor) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  // Torch pins a storage whose address NumPy has, by making it not resizable.
  if (storage.allocator() != c10::GetCPUAllocator() || !storage.resizable() ||
      storage.nbytes() < SharedHeap::kFewestBytes) {
    return;
  }
  c10::DataPtr shared = sharedAllocator().allocate(storage.nbytes());
  std::memcpy(shared.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(shared));
  storage.set_allocator(&sharedAllocator());
}

}  // namespace adasum
