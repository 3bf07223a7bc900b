#include "backend/monitor/flight_recorder.h"

#include <torch/csrc/distributed/c10d/Utils.hpp>

namespace adasum {

FlightRecorder& FlightRecorder::ofProcess() {
  // Never destroyed, since a call that was left behind may end during the exit.
  static auto& recorder = *new FlightRecorder(std::max(
      0, c10d::getCvarInt({"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}, 2000)));
  return recorder;
}

uint64_t FlightRecorder::add(Entry entry) {
  if (capacity_ == 0) {
    return 0;
  }
  const std::scoped_lock lock(mutex_);
  if (ring_.size() < capacity_) {
    ring_.push_back(std::move(entry));
  } else {
    ring_[(added_ - cleared_) % capacity_] = std::move(entry);
  }
  return ++added_;
}

void FlightRecorder::end(uint64_t number, Outcome outcome) {
  const std::scoped_lock lock(mutex_);
  if (number + ring_.size() > added_) {
    ring_[(number - 1 - cleared_) % capacity_].outcome = outcome;
  }
}

FlightRecorder::Dump FlightRecorder::dump() const {
  const std::scoped_lock lock(mutex_);
  Dump dump{added_ - cleared_ - ring_.size(), {}};
  for (size_t i = 0; i < ring_.size(); ++i) {
    dump.entries.push_back(ring_[(dump.dropped + i) % capacity_]);
  }
  return dump;
}

void FlightRecorder::clear() {
  const std::scoped_lock lock(mutex_);
  ring_.clear();
  cleared_ = added_;
}

}  // namespace adasum
