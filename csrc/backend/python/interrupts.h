// Ctrl-C in our waits.
#pragma once

#include "backend/engine/interpreter.h"

namespace adasum {

// With the GIL held.
Interpreter pythonInterpreter();

}  // namespace adasum
