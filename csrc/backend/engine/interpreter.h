// What waits need of Python. backend/python/interrupts.cpp provides it.
#pragma once

#include <functional>

#include "common/clock.h"

namespace adasum {

// What the program is handling, or is ending because of.
enum class Unwinding : uint8_t { No, Error, CtrlC };

// Once, with the GIL held, before any group is made.
void noteMainThread();

// Runs now and then during a long wait, and may throw to end it.
using InterruptCheck = void (*)();
inline constexpr std::chrono::milliseconds kInterruptPeriod{100};

// For a wait that leaves the call running: throws what Python does on Ctrl-C.
void interruptWait();
// For a wait inside a call, which cannot go on afterwards: throws that as a Failure.
void interruptCall();
// When one of these last threw, in any group.
Clock::time_point lastInterrupt();

// Around the waits that the backward pass makes. Autograd's threads hear Ctrl-C only inside one.
class InterruptibleScope {
 public:
  InterruptibleScope();
  ~InterruptibleScope();
  InterruptibleScope(const InterruptibleScope&) = delete;
  InterruptibleScope& operator=(const InterruptibleScope&) = delete;

  // On this thread.
  static bool isOpen();
};

// For waits that torch may reach with the GIL held, as from get_future() and is_completed().
void withoutGil(const std::function<void()>& wait);

Unwinding unwinding();

}  // namespace adasum
