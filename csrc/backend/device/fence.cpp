#include "backend/device/fence.h"

#include <c10/core/DeviceGuard.h>

namespace adasum {

Fence::Fence(c10::Device device, WorkPtr work)
    : device_(device), work_(std::move(work)), event_(device.type()) {
  if (!work_) {
    event_.record(currentStream(device_));
  }
}

bool Fence::reached() const {
  // Or a query from a thread that never chose a device would start a context on device 0.
  const c10::DeviceGuard guard(device_);
  if (!work_) {
    return event_.query();
  }
  const bool completed = work_->isCompleted();
  if (const auto error = work_->exception()) {
    std::rethrow_exception(error);
  }
  return completed;
}

void Fence::blockCurrentStream() const {
  work_ ? work_->synchronize() : event_.block(currentStream(device_));
}

}  // namespace adasum
