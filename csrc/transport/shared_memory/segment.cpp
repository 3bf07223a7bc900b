#include "transport/shared_memory/segment.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <system_error>

#include "common/clock.h"

namespace adasum {
namespace {

using namespace std::chrono_literals;

// Longer than ranks in step ever wait for each other. A sleeper tends to be woken on its waker's
// core, after which the two take turns on it.
constexpr std::chrono::microseconds kSpin = 1ms;
// In the background, a thread shares its core with the caller's, and so does the peer's. A longer
// spin for a peer that has lost its core only takes time from the backward pass.
constexpr std::chrono::microseconds kBackgroundSpin = 100us;
constexpr timespec kNap{.tv_sec = 0, .tv_nsec = 50'000'000};
constexpr int64_t kFewestBytesPerRank = 64 << 10;
constexpr int kPopulateForWriting = 23;  // MADV_POPULATE_WRITE, which older headers lack

// The kernel drops a process's locks when it dies, and forked children do not inherit them.
struct flock lockOn(int localRank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = localRank, .l_len = 1, .l_pid = 0};
}

// Pages that are allocated now cannot be missing later, which would be a SIGBUS.
bool allocatePages(int file, int64_t begin, int64_t end) {
  while (fallocate(file, 0, begin, end - begin) != 0) {
    if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

}  // namespace

// The header is this, and then a Member for each rank.
struct SharedSegment::Allocation {
  alignas(kCacheLine) std::atomic<int> allocator;  // its local rank, plus one
  std::atomic<int64_t> bytes;                      // of the whole segment, once it has ended
};

struct SharedSegment::Member {
  alignas(kCacheLine) std::atomic<uint32_t> asleep;  // the futex
  std::atomic<pid_t> process;                        // set once it holds its lock
  std::atomic<bool> left;
};

SharedSegment::SharedSegment(int file, int localRank, int localSize, int64_t bytesPerRank)
    : file_(file),
      localRank_(localRank),
      localSize_(localSize),
      spins_(static_cast<unsigned>(localSize) <= std::thread::hardware_concurrency()),
      mappedBytes_(localSize * bytesPerRank) {
  const struct flock lock = lockOn(localRank);
  void* base = MAP_FAILED;
  if (allocatePages(file, 0, headerBytes()) && fcntl(file, F_SETLK, &lock) == 0) {
    base = mmap(nullptr, mappedBytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  if (base == MAP_FAILED) {
    const int error = errno;
    close(file);
    throw std::system_error(error, std::generic_category(), "mapping shared memory");
  }
  base_ = static_cast<std::byte*>(base);
  member(localRank).process = getpid();
}

SharedSegment::~SharedSegment() {
  if (member(localRank_).process == getpid()) {  // and not a forked child
    leave();
  }
  munmap(base_, mappedBytes_);
  close(file_);
}

SharedSegment::Allocation& SharedSegment::allocation() const {
  return *reinterpret_cast<Allocation*>(base_);
}

SharedSegment::Member& SharedSegment::member(int localRank) const {
  return reinterpret_cast<Member*>(base_ + sizeof(Allocation))[localRank];
}

int64_t SharedSegment::headerBytes() const {
  return int64_t{sizeof(Allocation)} + localSize_ * int64_t{sizeof(Member)};
}

int SharedSegment::allocateOnce() {
  if (int earlier = 0; !allocation().allocator.compare_exchange_strong(earlier, localRank_ + 1)) {
    return earlier - 1;
  }
  int64_t bytes = mappedBytes_;
  while (bytes > headerBytes() && !allocatePages(file_, headerBytes(), bytes)) {
    bytes = bytes / 2 >= localSize_ * kFewestBytesPerRank ? bytes / 2 : headerBytes();
  }
  allocation().bytes = bytes;
  wakeAll();
  return localRank_;
}

bool SharedSegment::allocationEnded() const {
  return allocation().bytes != 0;
}

bool SharedSegment::layOut() {
  const int64_t rest = allocation().bytes - headerBytes();
  const int64_t pipes = int64_t{localSize_} * (localSize_ - 1);
  const int64_t pipeStride = rest / 5 / pipes / kCacheLine * kCacheLine;
  pipeBytes_ = pipeStride - int64_t{sizeof(Pipe)};
  bufferBytes_ = (rest - pipes * pipeStride) / localSize_ / kCacheLine * kCacheLine;
  pipes_ = base_ + headerBytes();
  buffers_ = pipes_ + pipes * pipeStride;
  // Or page faults would slow the first few hundred calls. Older kernels refuse, which is harmless.
  madvise(base_, allocation().bytes, kPopulateForWriting);
  return pipeBytes_ >= kCacheLine;
}

Pipe& SharedSegment::pipe(int from, int to) const {
  const int64_t index = int64_t{from} * (localSize_ - 1) + (to < from ? to : to - 1);
  return *reinterpret_cast<Pipe*>(pipes_ + index * (pipeBytes_ + int64_t{sizeof(Pipe)}));
}

std::byte* SharedSegment::pipeData(int from, int to) const {
  return reinterpret_cast<std::byte*>(&pipe(from, to) + 1);
}

void SharedSegment::await(const std::function<bool()>& ready, const std::function<void()>& check,
                          bool background) const {
  const auto spin = background ? kBackgroundSpin : kSpin;
  // Yielding instead would give a whole time slice away to any busy thread, such as autograd's.
  for (const auto end = Clock::now() + spin; spins_ && Clock::now() < end;) {
    if (ready()) {
      return;
    }
  }
  // All accesses are sequentially consistent, so either we see the news or wake() sees the flag.
  std::atomic<uint32_t>& asleep = member(localRank_).asleep;
  for (asleep = 1; !ready(); asleep = 1) {
    check();
    syscall(SYS_futex, &asleep, FUTEX_WAIT, 1, &kNap, nullptr, 0);
  }
  asleep = 0;
}

void SharedSegment::wake(int localRank) const {
  std::atomic<uint32_t>& asleep = member(localRank).asleep;
  if (asleep != 0 && asleep.exchange(0) != 0) {
    syscall(SYS_futex, &asleep, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }
}

void SharedSegment::wakeAll() const {
  for (int localRank = 0; localRank < localSize_; ++localRank) {
    wake(localRank);
  }
}

void SharedSegment::leave() const {
  member(localRank_).left = true;
  wakeAll();
}

bool SharedSegment::gone(int localRank) const {
  const pid_t process = member(localRank).process;
  struct flock lock = lockOn(localRank);
  return member(localRank).left || (process != 0 && process != getpid() &&
                                    fcntl(file_, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK);
}

}  // namespace adasum
