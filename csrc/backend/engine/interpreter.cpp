#include "backend/engine/interpreter.h"

#include "common/failure.h"

namespace adasum {
namespace {

Interpreter python;

}  // namespace

void setInterpreter(Interpreter interpreter) {
  python = interpreter;
}

void interruptWait() {
  python.raiseIfInterrupted();
}

void interruptCall() {
  try {
    interruptWait();
  } catch (...) {
    throw Error({.kind = Failure::Kind::Interrupted, .original = std::current_exception()});
  }
}

void withoutGil(const std::function<void()>& wait) {
  python.runWithoutGil(wait);
}

bool isUnwinding() {
  return python.isUnwinding();
}

}  // namespace adasum
