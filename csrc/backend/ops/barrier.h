#pragma once

#include "backend/engine/engine.h"

namespace adasum {

WorkPtr submitBarrier(Engine& engine, std::chrono::milliseconds timeout, bool awaited);

}  // namespace adasum
