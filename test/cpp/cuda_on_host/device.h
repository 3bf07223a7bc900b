#pragma once

#include "kernels/device.h"

namespace adasum::test {

// The real CUDA kernels and their launcher, run on the host over host memory.
std::unique_ptr<Device> makeCudaOnHost();
int64_t cudaLaunchesOnHost();

}  // namespace adasum::test
