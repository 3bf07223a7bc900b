#include "backend/engine/interpreter.h"

#include <atomic>

#include "common/failure.h"

namespace adasum {
namespace {

Interpreter python;
std::atomic<Clock::time_point> interruptedAt = Clock::time_point::min();
thread_local int openScopes = 0;

}  // namespace

void setInterpreter(Interpreter interpreter) {
  python = interpreter;
}

void interruptWait() {
  try {
    python.raiseIfInterrupted();
  } catch (...) {
    interruptedAt = Clock::now();
    throw;
  }
}

void interruptCall() {
  try {
    interruptWait();
  } catch (...) {
    throw Error({.kind = Failure::Kind::Interrupted, .original = std::current_exception()});
  }
}

Clock::time_point lastInterrupt() {
  return interruptedAt;
}

InterruptibleScope::InterruptibleScope() {
  ++openScopes;
}

InterruptibleScope::~InterruptibleScope() {
  if (--openScopes == 0) {
    python.endWait();
  }
}

bool InterruptibleScope::isOpen() {
  return openScopes > 0;
}

void withoutGil(const std::function<void()>& wait) {
  python.runWithoutGil(wait);
}

Unwinding unwinding() {
  return python.unwinding();
}

}  // namespace adasum
