// A device for tests, registered with c10 as PrivateUse1. Its memory is host memory, but each of
// its streams is a thread with a queue, so anything not ordered by an event really races.
#pragma once

#include <functional>

#include "backend/compat.h"
#include "backend/device/accelerator.h"

namespace adasum::test {

inline c10::Device queueDevice(int index) {
  return {c10::DeviceType::PrivateUse1, static_cast<c10::DeviceIndex>(index)};
}

// Runs the CPU kernels in the order of the current stream.
Accelerator queueAccelerator();

void enqueue(c10::Device device, std::function<void()> task);
void drainAllStreams();

// Makes device 0 ignore its nth wait for an event from now, counting from 1.
void dropWait(int nth);

}  // namespace adasum::test
