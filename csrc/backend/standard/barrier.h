#pragma once

#include "backend/engine/engine.h"

namespace adasum {

WorkPtr submitBarrier(Engine& engine, std::chrono::milliseconds timeout, bool awaited);
void runMonitoredBarrier(Engine& engine, c10d::Backend& library,
                         const c10d::BarrierOptions& options, bool waitAllRanks);

}  // namespace adasum
