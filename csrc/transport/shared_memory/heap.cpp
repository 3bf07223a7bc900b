#include "transport/shared_memory/heap.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <string_view>
#include <tuple>

#include "transport/shared_memory/memory_file.h"

namespace adasum {
namespace {

// FSDP2 allocates for every call, so released blocks keep their memory, up to this much.
constexpr int64_t kMostIdleBytes = 512 << 20;
// Each is a mapping, of which Linux allows a process about 65,000.
constexpr size_t kMostBlocks = 8192;

std::mutex heapMutex;  // for all of the heap, so that a fork finds it whole
SharedHeap* heapOfProcess = nullptr;

// The kernel would sooner end a process than refuse it pages.
int64_t mostHeldBytes() {
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 4;
}

// Up to an eighth more, so that blocks fit later requests too. Whole pages of any size.
int64_t blockBytesFor(int64_t bytes) {
  const auto step =
      std::max(static_cast<int64_t>(std::bit_floor<uint64_t>(bytes) / 8), SharedHeap::kFewestBytes);
  return (bytes + step - 1) / step * step;
}

}  // namespace

bool allocatePages(int file, int64_t begin, int64_t end) {
  while (fallocate(file, 0, begin, end - begin) != 0) {
    if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

void mapPagesNow(std::byte* data, int64_t bytes) {
  constexpr int kPopulateForWriting = 23;  // MADV_POPULATE_WRITE, which older headers lack
  const auto intoPage =
      static_cast<int64_t>(std::bit_cast<uintptr_t>(data) % sysconf(_SC_PAGESIZE));
  madvise(data - intoPage, bytes + intoPage, kPopulateForWriting);
}

SharedHeap& SharedHeap::ofProcess() {
  const auto beforeFork = [] {
    heapMutex.lock();
    if (heapOfProcess != nullptr) {
      heapOfProcess->takeSnapshot();
    }
  };
  const auto inChild = [] {
    if (heapOfProcess != nullptr) {
      heapOfProcess->moveIntoSnapshot();
      heapOfProcess = nullptr;
    }
    heapMutex.unlock();
  };
  [[maybe_unused]] static const int registered =
      pthread_atfork(beforeFork, [] { heapMutex.unlock(); }, inChild);
  const std::scoped_lock lock(heapMutex);
  if (heapOfProcess == nullptr) {
    heapOfProcess = new SharedHeap;  // never deleted, since tensors may be freed at any time
  }
  return *heapOfProcess;
}

SharedHeap::SharedHeap() {
  const int file = createMemoryFile("tensors-of-adasum");
  if (struct stat status{}; file >= 0 && fstat(file, &status) == 0) {
    address_ = {file, status.st_dev, status.st_ino};
  }
}

// The kernel copies on write only what is private, and the parent's blocks must stay shared.
void SharedHeap::takeSnapshot() {
  const int64_t bytes = heldBytes_ - idleBytes_;
  const bool fresh = snapshot_.empty();
  if (fresh) {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {  // as it does for no bytes
      return;
    }
    madvise(data, bytes, MADV_HUGEPAGE);
    snapshot_ = {static_cast<std::byte*>(data), static_cast<size_t>(bytes)};
    mapPagesNow(snapshot_.data(), bytes);
  }
  std::byte* copy = snapshot_.data();
  for (const auto& [data, block] : used_) {
    for (int64_t at = 0; at < block.bytes; at += kFewestBytes, copy += kFewestBytes) {
      // Writing would end the sharing with earlier children.
      if (fresh || std::memcmp(copy, data + at, kFewestBytes) != 0) {
        std::memcpy(copy, data + at, kFewestBytes);
      }
    }
  }
}

void SharedHeap::dropSnapshot() const {
  if (!snapshot_.empty()) {
    munmap(snapshot_.data(), snapshot_.size());
    snapshot_ = {};
  }
}

void SharedHeap::moveIntoSnapshot() {
  bool whole = true;
  int64_t at = 0;
  for (const auto& [data, block] : used_) {
    if (snapshot_.empty() || mremap(snapshot_.data() + at, block.bytes, block.bytes,
                                    MREMAP_MAYMOVE | MREMAP_FIXED, block.data) == MAP_FAILED) {
      // A fork cannot be failed from here, and most children never look.
      mprotect(block.data, block.bytes, PROT_NONE);
      whole = false;
    }
    at += block.bytes;
  }
  if (!whole) {
    constexpr std::string_view kMessage =
        "adasum: there was no memory to copy the shared tensors, such as gradients, for this "
        "forked "
        "child. It will crash if it uses them.\n";
    std::ignore = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  }
  close(address_.file);
}

std::byte* SharedHeap::allocate(int64_t bytes) {
  static const int64_t most = mostHeldBytes();
  if (bytes < kFewestBytes || bytes > most || address_.file < 0) {
    return nullptr;
  }
  bytes = blockBytesFor(bytes);
  const std::scoped_lock lock(heapMutex);
  dropSnapshot();
  if (const auto idle = std::ranges::find(idle_, bytes, &Block::bytes); idle != idle_.end()) {
    const Block block = used_[idle->data] = *idle;
    idle_.erase(idle);
    idleBytes_ -= bytes;
    return block.data;
  }
  const int64_t room = most - (heldBytes_ - idleBytes_) - bytes;
  if (room < 0) {
    return nullptr;
  }
  shrinkIdleTo(room);
  return takeFresh(bytes);
}

std::byte* SharedHeap::takeFresh(int64_t bytes) {
  auto block = std::ranges::find(hollow_, bytes, &Block::bytes);
  if (block == hollow_.end()) {
    void* data =
        used_.size() + idle_.size() + hollow_.size() < kMostBlocks
            ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, address_.file, fileBytes_)
            : MAP_FAILED;
    if (data == MAP_FAILED) {
      return nullptr;
    }
    block = hollow_.insert(block, {static_cast<std::byte*>(data), fileBytes_, bytes});
    fileBytes_ += bytes;
  }
  if (!allocatePages(address_.file, block->offset, block->offset + bytes)) {
    return nullptr;
  }
  const Block taken = used_[block->data] = *block;
  hollow_.erase(block);
  heldBytes_ += bytes;
  mapPagesNow(taken.data, bytes);
  return taken.data;
}

void SharedHeap::release(std::byte* data) {
  const std::scoped_lock lock(heapMutex);
  dropSnapshot();
  if (const auto node = used_.extract(data)) {  // or else it is from before a fork
    idleBytes_ += node.mapped().bytes;
    idle_.push_front(node.mapped());
    shrinkIdleTo(kMostIdleBytes);
  }
}

// A hole frees the memory, even while other ranks have it mapped.
void SharedHeap::shrinkIdleTo(int64_t bytes) {
  while (idleBytes_ > bytes) {
    const Block& oldest = idle_.back();
    fallocate(address_.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, oldest.offset,
              oldest.bytes);
    idleBytes_ -= oldest.bytes;
    heldBytes_ -= oldest.bytes;
    hollow_.splice(hollow_.end(), idle_, std::prev(idle_.end()));
  }
}

std::optional<int64_t> SharedHeap::offsetOf(const std::byte* data, int64_t bytes) const {
  const std::scoped_lock lock(heapMutex);
  dropSnapshot();
  const auto after = used_.upper_bound(data);
  if (after == used_.begin()) {
    return std::nullopt;
  }
  const Block& block = std::prev(after)->second;
  const int64_t within = data - block.data;
  return within + bytes <= block.bytes ? std::optional(block.offset + within) : std::nullopt;
}

}  // namespace adasum
