// Parts are made outside the lock, since that runs Python or asks the device. If two threads make
// the same part, the first to store it wins.
#include "backend/device/devices.h"

#include "backend/device/streams.h"
#include "transport/abandon.h"
#include "transport/nccl/nccl_transport.h"
#include "transport/staged/staged_transport.h"

namespace adasum {

Devices::Devices(Accelerator accelerator, std::function<BackendPtr()> makeNccl,
                 std::shared_ptr<Transport> host)
    : accelerator_(std::move(accelerator)),
      makeNccl_(std::move(makeNccl)),
      host_(std::move(host)) {}

BackendPtr Devices::ncclFor(c10::Device device, std::chrono::milliseconds timeout) {
  if (device.is_cpu()) {
    return {};
  }
  TORCH_CHECK_VALUE(device.type() == accelerator_.type,
                    "adasum: only CPU and CUDA tensors are supported, but got one on ", device);
  TORCH_CHECK(
      accelerator_.makeKernels,
      "adasum: this build of torch-adasum has no CUDA support, but got a tensor on ", device,
      ". Install the CUDA toolkit, put nvcc on PATH or set CUDA_HOME, and run in its source "
      "folder: pip install --force-reinstall --no-deps --no-cache-dir .");
  if (BackendPtr made = nccl(); made || !makeNccl_) {
    return made;
  }
  const BackendPtr fresh = makeNccl_();
  fresh->setTimeout(timeout);
  const std::scoped_lock lock(mutex_);
  if (!nccl_) {
    nccl_ = fresh;
  }
  return nccl_;
}

BackendPtr Devices::nccl() const {
  const std::scoped_lock lock(mutex_);
  return nccl_;
}

std::shared_ptr<SideStream> Devices::sideStream(c10::Device device) {
  if (const std::scoped_lock lock(mutex_); sideStreams_.contains(device.index())) {
    return sideStreams_.at(device.index());
  }
  std::unique_ptr<Transport> transport;
  if (usesNccl()) {
    transport = std::make_unique<NcclTransport>(nccl(), device);
  } else {
    transport = std::make_unique<StagedTransport>(*host_, device);
  }
  // Urgent, so that short kernels between messages do not queue behind the backward pass.
  const std::shared_ptr<SideStream> fresh(
      new SideStream{pooledStream(device), std::move(transport), accelerator_.makeKernels(device)});
  const std::scoped_lock lock(mutex_);
  return sideStreams_.try_emplace(device.index(), fresh).first->second;
}

int64_t Devices::scratchBytes() const {
  const std::scoped_lock lock(mutex_);
  int64_t bytes = 0;
  for (const auto& [index, side] : sideStreams_) {
    bytes += side->context.scratchBytes();
  }
  return bytes;
}

void Devices::shutdown(bool failed) {
  std::unique_lock lock(mutex_);
  const BackendPtr nccl = nccl_;
  auto sideStreams = std::exchange(sideStreams_, {});
  lock.unlock();
  if (nccl) {
    // A communicator that was still starting has missed the first abort.
    failed ? nccl->abort() : nccl->shutdown();
  }
  if (failed && !host_->traits().releasesOnFailure) {
    abandon(std::move(sideStreams));  // with their scratch memory
  }
}

}  // namespace adasum
