#pragma once

#include <cuda_runtime_api.h>

#include "simulator.h"

namespace simulated {

inline constexpr size_t kDeviceBytes = size_t{8} << 30;

// Starts the current device's context if it has none, and returns that device.
int useDevice();
// Keeps `error` for cudaGetLastError().
cudaError_t raise(cudaError_t error);

}  // namespace simulated
