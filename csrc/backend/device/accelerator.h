#pragma once

#include <c10/core/Device.h>

#include <functional>

#include "kernels/device.h"

namespace adasum {

// What the backend needs from a kind of device, beyond c10's streams and events.
struct Accelerator {
  c10::DeviceType type = c10::DeviceType::CUDA;
  // Kernels that run on the device's current stream. Empty if the build has none.
  std::function<std::unique_ptr<Device>(c10::Device)> makeKernels;
  // Whether the current stream is being recorded into a graph.
  std::function<bool()> capturing = [] { return false; };
  // Lets a background thread ask about events without spoiling another thread's recording.
  std::function<void()> ignoreCaptures = [] {};
};

// The build links either cuda.cpp or no_cuda.cpp.
Accelerator cudaAccelerator();

}  // namespace adasum
