#pragma once

#include <c10/core/DeviceGuard.h>

namespace adasum {

// For whatever holds events. After destroying one, c10 goes back to the thread's device in a way
// that starts a context there, which is device 0 for a thread that never chose one.
template <class Release>
void releaseOn(c10::Device device, Release release) noexcept {
  c10::OptionalDeviceGuard guard;
  try {
    guard.reset_device(device);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): CUDA has failed or ended
  }
  release();
}

}  // namespace adasum
