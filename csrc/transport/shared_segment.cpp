#include "transport/shared_segment.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <system_error>

#include "transport/pause.h"

namespace adasum {
namespace {

using namespace std::chrono_literals;

// Longer than ranks in step ever wait for each other. A sleeper tends to be woken on its waker's
// core, after which the two take turns on it.
constexpr auto kSpin = 1ms;
constexpr timespec kNap{.tv_sec = 0, .tv_nsec = 50'000'000};
// The kernel drops a process's locks when it dies, and forked children do not inherit them.
struct flock lockOn(int seat) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = seat, .l_len = 1, .l_pid = 0};
}

}  // namespace

struct SharedSegment::Seat {
  alignas(kLine) std::atomic<uint32_t> asleep;  // the futex
  std::atomic<pid_t> process;                   // set once it holds its lock
  std::atomic<bool> left;
};

// Seats come first, then pipes in a fifth of the rest, then panes.
SharedSegment::SharedSegment(int file, int seat, int seats)
    : file_(file),
      seat_(seat),
      seats_(seats),
      spins_(static_cast<unsigned>(seats) <= std::thread::hardware_concurrency()),
      bytes_(lseek(file, 0, SEEK_END)) {
  const int64_t header = seats * int64_t{sizeof(Seat)};
  const int64_t pipes = int64_t{seats} * (seats - 1);
  const int64_t pipeStride = (bytes_ - header) / 5 / pipes / kLine * kLine;
  pipeBytes_ = pipeStride - int64_t{sizeof(Pipe)};
  paneBytes_ = (bytes_ - header - pipes * pipeStride) / seats / kLine * kLine;

  const struct flock lock = lockOn(seat);
  void* base = MAP_FAILED;
  errno = ENOSPC;
  if (pipeBytes_ >= kLine && fcntl(file, F_SETLK, &lock) == 0) {
    base = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
  }
  if (base == MAP_FAILED) {
    const int error = errno;
    close(file);
    throw std::system_error(error, std::generic_category(), "mapping shared memory");
  }
  base_ = static_cast<std::byte*>(base);
  pipes_ = base_ + header;
  panes_ = pipes_ + pipes * pipeStride;
  state(seat).process = getpid();
}

SharedSegment::~SharedSegment() {
  if (state(seat_).process == getpid()) {  // and not a forked child
    leave();
  }
  munmap(base_, bytes_);
  close(file_);
}

SharedSegment::Seat& SharedSegment::state(int seat) const {
  return reinterpret_cast<Seat*>(base_)[seat];
}

Pipe& SharedSegment::pipe(int from, int to) const {
  const int64_t index = int64_t{from} * (seats_ - 1) + (to < from ? to : to - 1);
  return *reinterpret_cast<Pipe*>(pipes_ + index * (pipeBytes_ + int64_t{sizeof(Pipe)}));
}

std::byte* SharedSegment::pipeData(int from, int to) const {
  return reinterpret_cast<std::byte*>(&pipe(from, to) + 1);
}

void SharedSegment::await(const std::function<bool()>& ready,
                          const std::function<void()>& check) const {
  // Yielding instead would give a whole time slice away to any busy thread, such as autograd's.
  for (const auto end = Clock::now() + kSpin; spins_ && Clock::now() < end;) {
    if (ready()) {
      return;
    }
  }
  // All accesses are sequentially consistent, so either we see the news or wake() sees the flag.
  std::atomic<uint32_t>& asleep = state(seat_).asleep;
  for (asleep = 1; !ready(); asleep = 1) {
    check();
    syscall(SYS_futex, &asleep, FUTEX_WAIT, 1, &kNap, nullptr, 0);
  }
  asleep = 0;
}

void SharedSegment::wake(int seat) const {
  std::atomic<uint32_t>& asleep = state(seat).asleep;
  if (asleep != 0 && asleep.exchange(0) != 0) {
    syscall(SYS_futex, &asleep, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }
}

void SharedSegment::leave() const {
  state(seat_).left = true;
  for (int seat = 0; seat < seats_; ++seat) {
    wake(seat);
  }
}

bool SharedSegment::gone(int seat) const {
  const pid_t process = state(seat).process;
  struct flock lock = lockOn(seat);
  return state(seat).left || (process != 0 && process != getpid() &&
                              fcntl(file_, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK);
}

}  // namespace adasum
