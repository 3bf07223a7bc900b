// Parts are made outside the lock, since that runs Python or asks the device. If two threads make
// the same part, the first to store it wins.
#include "backend/device/devices.h"

#include "backend/device/release.h"
#include "backend/engine/interpreter.h"
#include "transport/abandon.h"
#include "transport/staged/staged_transport.h"
#include "transport/streams.h"

namespace adasum {

Devices::Devices(Accelerator accelerator, std::function<NcclParts()> makeNccl,
                 std::shared_ptr<Transport> host)
    : accelerator_(std::move(accelerator)),
      makeNccl_(std::move(makeNccl)),
      host_(std::move(host)) {}

std::shared_ptr<Nccl> Devices::ncclFor(c10::Device device, std::chrono::milliseconds timeout) {
  if (device.is_cpu()) {
    return {};
  }
  TORCH_CHECK_VALUE(device.is_cuda(),
                    "adasum: only CPU and CUDA tensors are supported, but got one on ", device);
  if (std::shared_ptr<Nccl> made = nccl(); made || !makeNccl_) {
    return made;
  }
  const std::shared_ptr<Nccl> fresh(
      new Nccl(makeNccl_()), [device](Nccl* nccl) { releaseOn(device, [&] { delete nccl; }); });
  fresh->backend().setTimeout(timeout);
  const std::scoped_lock lock(mutex_);
  if (!nccl_) {
    nccl_ = fresh;
  }
  return nccl_;
}

std::shared_ptr<Nccl> Devices::nccl() const {
  const std::scoped_lock lock(mutex_);
  return nccl_;
}

std::shared_ptr<SideStream> Devices::sideStream(c10::Device device) {
  if (const std::scoped_lock lock(mutex_); sideStreams_.contains(device.index())) {
    return sideStreams_.at(device.index());
  }
  TORCH_CHECK(accelerator_.makeKernels,
              "adasum: this build of torch-adasum has no CUDA support, which Adasum and grouped "
              "calls need for a tensor on ",
              device, ": ", accelerator_.whyNoKernels);
  // Urgent, so that short kernels between messages do not queue behind the backward pass.
  const c10::Stream stream = pooledStream(device);
  std::shared_ptr<NcclTransport> overNccl;
  std::shared_ptr<Transport> transport;
  if (usesNccl()) {
    transport = overNccl =
        std::make_shared<NcclTransport>(nccl(), device, accelerator_.handleOf(stream));
  } else {
    transport = std::make_shared<StagedTransport>(*host_, device);
  }
  const std::shared_ptr<SideStream> fresh(
      new SideStream{stream, overNccl, transport, accelerator_.makeKernels(device)});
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

void Devices::shutdown(bool failed, std::chrono::milliseconds grace) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Nccl> nccl = nccl_;
  auto sideStreams = std::exchange(sideStreams_, {});
  lock.unlock();
  if (failed && !host_->traits().releasesOnFailure) {
    abandon(std::move(sideStreams));  // with their scratch memory
  }
  if (nccl) {
    failed || grace.count() == 0 ? nccl->abort([] { return false; })
                                 : nccl->shutdown(grace, interruptWait);
  }
}

}  // namespace adasum
