#pragma once

#include <algorithm>
#include <chrono>
#include <string>
#include <thread>

namespace adasum {

using Clock = std::chrono::steady_clock;

inline std::string timedOutAfter(std::chrono::milliseconds timeout) {
  return "timed out after " + std::to_string(timeout.count()) + " ms";
}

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
