#include "backend/engine/callbacks.h"

#include <iostream>
#include <utility>

#include "common/thread.h"

namespace adasum {
namespace {

thread_local Callbacks* serving = nullptr;
thread_local uint64_t servedPlace = Callbacks::kNoPlace;

}  // namespace

void Callbacks::start() {
  const std::scoped_lock lock(mutex_);
  if (threads_.empty() && !stopping_) {
    addThread();
  }
}

void Callbacks::reserve(uint64_t place) {
  const std::scoped_lock lock(mutex_);
  if (place != kNoPlace) {
    queue_.emplace(place, nullptr);
  }
}

void Callbacks::post(uint64_t place, std::function<void()> job) {
  std::unique_lock lock(mutex_);
  const auto entry = place == kNoPlace ? queue_.emplace(place, nullptr) : queue_.find(place);
  if (stopping_) {
    queue_.erase(entry);
    lock.unlock();
    changed_.notify_all();
    job();
    return;
  }
  entry->second.swap(job);
  addSpareThread();
  lock.unlock();
  changed_.notify_all();
}

bool Callbacks::idle() const {
  const std::scoped_lock lock(mutex_);
  return queue_.empty() && running_.empty();
}

bool Callbacks::runsThisThread() const {
  return serving == this;
}

bool Callbacks::waitUntilIdle(Clock::duration most) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, most, [&] { return queue_.empty() && running_.empty(); });
}

bool Callbacks::waitForEarlierJobs(Clock::duration most) {
  if (servedPlace == kNoPlace) {
    return true;
  }
  std::unique_lock lock(serving->mutex_);
  return serving->changed_.wait_for(lock, most, [] {
    const auto hasPlace = [](const Running& job) { return job.place != kNoPlace; };
    return std::ranges::find_if(serving->running_, hasPlace)->place == servedPlace;
  });
}

void Callbacks::join() {
  std::unique_lock lock(mutex_);
  while (
      !changed_.wait_for(lock, kStuckAfter, [&] { return queue_.empty() && running_.empty(); })) {
    if (lacksThread_) {
      addSpareThread();
    }
  }
  stopping_ = true;
  std::vector<std::thread> threads = std::exchange(threads_, {});
  lock.unlock();
  changed_.notify_all();
  std::ranges::for_each(threads, &std::thread::join);
}

void Callbacks::addThread() {
  threads_.reserve(threads_.size() + 1);
  threads_.push_back(startThread("adasum-callback", [this] { serve(); }));
}

void Callbacks::addSpareThread() {
  try {
    if (running_.size() == threads_.size()) {
      addThread();
      lacksThread_ = false;
    }
  } catch (const std::exception& error) {
    // Jobs still run in turn, but one that waits for a later one hangs.
    if (!std::exchange(lacksThread_, true)) {
      std::cerr << std::string("adasum: ") + error.what() + "\n";
    }
  }
}

void Callbacks::serve() {
  serving = this;
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || (!queue_.empty() && queue_.begin()->second); });
    if (stopping_) {
      return;
    }
    if (!running_.empty()) {
      if (const auto stuck = running_.back().since + kStuckAfter; Clock::now() < stuck) {
        changed_.wait_until(lock, stuck);
        continue;
      }
    }
    auto job = queue_.extract(queue_.begin());
    const auto own = running_.insert(running_.end(), {job.key(), Clock::now()});
    if (!queue_.empty()) {
      addSpareThread();
    }
    lock.unlock();
    servedPlace = job.key();
    job.mapped()();
    job = {};  // releasing a tensor can take the GIL
    lock.lock();
    running_.erase(own);
    changed_.notify_all();
  }
}

}  // namespace adasum
