// What waits need of Python, which the engine does not link to.
#pragma once

#include <chrono>
#include <functional>

namespace adasum {

struct Interpreter {
  void (*raiseIfInterrupted)() = [] {};
  void (*runWithoutGil)(const std::function<void()>&) = [](const auto& body) { body(); };
  bool (*isUnwinding)() = [] { return false; };
};

// Once, before any group is made.
void setInterpreter(Interpreter interpreter);

// Runs now and then during a long wait, and may throw to end it.
using InterruptCheck = void (*)();
inline constexpr std::chrono::milliseconds kInterruptPeriod{100};

// For a wait that leaves the call running: throws what Python does on Ctrl-C.
void interruptWait();
// For a wait inside a call, which cannot go on afterwards: throws that as a Failure.
void interruptCall();

// For waits that torch may reach with the GIL held, as from get_future() and is_completed().
void withoutGil(const std::function<void()>& wait);

// Whether the program is handling an exception, or is ending because of one.
bool isUnwinding();

}  // namespace adasum
