#pragma once

#include <pthread.h>

#include <cstdint>

namespace adasum {

// The process in which an object was made. A forked child has the object, but none of its threads,
// and its locks may be held for ever.
class HomeProcess {
 public:
  bool inForkedChild() const { return forksSoFar() != forks_; }

 private:
  // Cheaper than getpid(), which is a system call.
  static uint64_t forksSoFar() {
    static uint64_t forks = 0;
    [[maybe_unused]] static const int added = pthread_atfork(nullptr, nullptr, [] { ++forks; });
    return forks;
  }

  uint64_t forks_ = forksSoFar();
};

}  // namespace adasum
