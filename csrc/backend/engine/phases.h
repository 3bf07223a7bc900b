// The parts of a call in torch's profiler, from whichever thread runs it.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>

namespace adasum {

class Phases {
 public:
  using CallersState = std::shared_ptr<const at::ThreadLocalState>;

  // Null unless this thread is being profiled.
  static CallersState ofThisThread() {
    return at::hasCallbacks() ? std::make_shared<const at::ThreadLocalState>() : nullptr;
  }

  Phases(const char* call, const CallersState& state) : call_(call), state_(state.get()) {}
  ~Phases() { end(); }
  Phases(const Phases&) = delete;
  Phases& operator=(const Phases&) = delete;

  void begin(const char* phase) {
    end();
    if (state_ != nullptr) {
      // Only for a moment: the call's own work must not run under the caller's modes.
      const at::ThreadLocalStateGuard guard(*state_);
      event_ = std::make_unique<at::RecordFunction>(at::RecordScope::USER_SCOPE);
      event_->before(c10::str("adasum:", call_, ":", phase));
    }
  }

  void end() {
    if (event_) {
      const at::ThreadLocalStateGuard guard(*state_);
      event_.reset();
    }
  }

 private:
  const char* call_;
  const at::ThreadLocalState* state_;
  std::unique_ptr<at::RecordFunction> event_;
};

}  // namespace adasum
