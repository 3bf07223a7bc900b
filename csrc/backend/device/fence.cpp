#include "backend/device/fence.h"

#include "backend/device/release.h"

namespace adasum {

Fence::Fence(c10::Device device, std::weak_ptr<Nccl> nccl, WorkPtr work)
    : device_(device), nccl_(std::move(nccl)), work_(std::move(work)), event_(device.type()) {
  if (!work_) {
    event_.record(currentStream(device_));
  }
}

Fence::~Fence() {
  releaseOn(device_, [&] {
    work_.reset();
    event_ = c10::Event(device_.type());
  });
}

bool Fence::reached() const {
  // Or a query from a thread that never chose a device would start a context on device 0.
  const c10::DeviceGuard guard(device_);
  const bool completed = work_ ? work_->isCompleted() : event_.query();
  if (const auto error = work_ ? work_->exception() : nullptr) {
    std::rethrow_exception(error);
  }
  if (const std::shared_ptr<Nccl> nccl = nccl_.lock()) {
    nccl->throwIfFailed(device_);
  }
  return completed;
}

void Fence::blockCurrentStream() const {
  if (work_) {
    work_->synchronize();
  } else {
    event_.block(currentStream(device_));
  }
}

std::shared_ptr<const Fence> Fence::withoutWork() const {
  return work_ ? std::make_shared<Fence>(device_, nccl_) : nullptr;
}

}  // namespace adasum
