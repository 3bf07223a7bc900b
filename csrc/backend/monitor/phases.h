// The parts of a call in torch's profiler, from whichever thread runs it.
#pragma once

#include <c10/util/ApproximateClock.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/autograd/profiler_kineto.h>

namespace adasum {

// Each is reported whole, at its end. An event that is open when the profiler stops would later
// write to freed memory.
class Phases {
 public:
  using Profiler = std::shared_ptr<c10::ThreadLocalDebugInfo>;

  // Null unless this thread is being profiled.
  static Profiler ofThisThread() {
    namespace profiler = torch::profiler::impl;
    const bool on =
        at::hasCallbacks() && profiler::profilerType() == profiler::ActiveProfilerType::KINETO;
    return on ? c10::ThreadLocalDebugInfo::current() : nullptr;
  }

  Phases(const char* call, Profiler profiler) : call_(call), profiler_(std::move(profiler)) {}

  // Ends the present phase, and begins `next` unless that is null.
  void enter(const char* next) {
    if (!profiler_) {
      return;
    }
    const int64_t now = c10::getTime() / 1000;
    if (phase_ != nullptr) {
      report(now);
    }
    phase_ = next;
    began_ = now;
  }

 private:
  void report(int64_t ended) const {
    const c10::DebugInfoGuard guard(profiler_);
    try {
      torch::autograd::profiler::reportBackendEventToActiveKinetoProfiler(
          began_, ended, -1, at::RecordScope::USER_SCOPE, c10::str("adasum:", call_, ":", phase_),
          "adasum");
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
      // Torch takes none once a profiler of all threads has started.
    }
  }

  const char* call_;
  Profiler profiler_;
  const char* phase_ = nullptr;
  int64_t began_ = 0;  // microseconds
};

}  // namespace adasum
