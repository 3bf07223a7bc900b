// How a thread sleeps until another process has news for it. A doorbell lies in shared memory, and
// has one sleeper at a time.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <ctime>

namespace adasum {

class Doorbell {
 public:
  // Something has arrived, or there is room to send. Whoever waits for the second hears both.
  enum News : uint8_t { kArrival = 1, kRoom = 2 };

  // Whoever makes `ready` true must ring. Before each nap, `check` says whether to take it, and
  // may throw.
  template <class Ready, class Check>
  void sleepUntil(const Ready& ready, const Check& check, News awaited) {
    constexpr timespec kNap{.tv_sec = 0, .tv_nsec = 50'000'000};
    // All accesses are sequentially consistent, so either we see the news or ring() sees the flag.
    for (awaited_ = awaited; !ready(); awaited_ = awaited) {
      if (check()) {
        syscall(SYS_futex, &awaited_, FUTEX_WAIT, uint32_t{awaited}, &kNap, nullptr, 0);
      }
    }
    awaited_ = 0;
  }

  void ring(News news = kArrival) {
    if (awaited_ >= news && awaited_.exchange(0) != 0) {
      syscall(SYS_futex, &awaited_, FUTEX_WAKE, 1, nullptr, nullptr, 0);
    }
  }

 private:
  std::atomic<uint32_t> awaited_;
};

}  // namespace adasum
