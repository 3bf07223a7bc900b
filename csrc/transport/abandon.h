#pragma once

#include <mutex>
#include <vector>

namespace adasum {

// Keeps `owner` alive for as long as the process, because MPI may still use its memory.
template <class T>
void abandon(T owner) {
  static auto& abandoned = *new std::vector<T>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  abandoned.push_back(std::move(owner));
}

}  // namespace adasum
