#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace adasum {

using Clock = std::chrono::steady_clock;

constexpr Clock::time_point kNever = Clock::time_point::max();

// Stands for no limit where adding it to a time must not overflow.
inline constexpr std::chrono::milliseconds kCentury = std::chrono::years(100);

// Between polls of something that cannot wake a thread, such as a CUDA event or an MPI request. The
// pause grows with the time already spent, which bounds both the lateness and the CPU used.
inline void pause(Clock::duration waited) {
  using namespace std::chrono_literals;
  if (waited < 10ms) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min<Clock::duration>(waited / 256, 1ms));
  }
}

}  // namespace adasum
