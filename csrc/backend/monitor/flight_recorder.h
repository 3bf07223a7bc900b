// The process's latest collectives. Torch's own recorder is hidden from other libraries, so the
// Python package adds these to its dumps.
#pragma once

#include <c10/core/ScalarType.h>

#include <memory>
#include <mutex>
#include <vector>

#include "backend/monitor/group_label.h"
#include "common/clock.h"

namespace adasum {

class FlightRecorder {
 public:
  enum class Outcome : uint8_t { Unfinished, Succeeded, Failed };

  struct Tensors {
    int64_t inputElements = 0;
    int64_t outputElements = 0;
    c10::ScalarType dtype = c10::kByte;
  };

  struct Entry {
    std::shared_ptr<const GroupLabel> group;
    const char* call;
    uint64_t sequence;
    Tensors tensors;
    Clock::time_point started;
    std::chrono::milliseconds timeout;
    Outcome outcome = Outcome::Unfinished;
  };

  static FlightRecorder& ofProcess();

  // Returns its number, from 1 up.
  uint64_t add(Entry entry);
  void end(uint64_t number, Outcome outcome);

  struct Dump {
    uint64_t dropped;
    std::vector<Entry> entries;  // oldest first
  };
  Dump dump() const;
  void clear();

 private:
  explicit FlightRecorder(size_t capacity) : capacity_(capacity) {}

  size_t capacity_;
  mutable std::mutex mutex_;
  std::vector<Entry> ring_;
  uint64_t added_ = 0;
  uint64_t cleared_ = 0;  // `added_` when that last happened
};

}  // namespace adasum
