#include "backend/fence.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace adasum {

c10::Stream currentStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

c10::Stream pooledStream(c10::Device device, bool urgent) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, urgent);
}

void stayOn(c10::Device device) {
  if (!device.is_cpu()) {
    c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
  }
}

void Fence::place(WorkPtr work) {
  const std::scoped_lock lock(mutex_);
  work_ = std::move(work);
  if (!work_) {
    event_.record(currentStream(device_));
  }
}

bool Fence::reached() {
  // Or a query from a thread that never chose a device would start a context on device 0.
  const c10::DeviceGuard guard(device_);
  const std::scoped_lock lock(mutex_);
  if (!work_) {
    return event_.was_marked_for_recording() && event_.query();
  }
  const bool completed = work_->isCompleted();
  if (const auto error = work_->exception()) {
    std::rethrow_exception(error);
  }
  return completed;
}

void Fence::blockCurrentStream() {
  WorkPtr released;
  const std::scoped_lock lock(mutex_);
  if (!work_) {
    event_.block(currentStream(device_));
    return;
  }
  // An event takes over from NCCL's Work, which would keep the outputs' memory from being reused.
  work_->synchronize();
  event_.record(currentStream(device_));
  released = std::move(work_);
}

}  // namespace adasum
