#pragma once

#include "backend/device/devices.h"
#include "backend/engine/engine.h"
#include "backend/ops/request.h"

namespace adasum {

// An Adasum or grouped allreduce: on the CPU, on a stream over NCCL, or staged through the host.
// If it throws, it has either refused the call or broken the group.
WorkPtr submitAllReduce(Engine& engine, Devices& devices, Tensors tensors,
                        const GroupedOptions& options);

}  // namespace adasum
