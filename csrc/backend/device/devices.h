#pragma once

#include <map>
#include <mutex>

#include "backend/compat.h"
#include "backend/device/accelerator.h"
#include "collectives/context.h"
#include "transport/nccl/nccl_transport.h"

namespace adasum {

// Where schedules run on one device: a stream beside the user's, with its kernels and scratch.
struct SideStream {
  c10::Stream stream;
  std::shared_ptr<NcclTransport> overNccl;  // null if messages go through the host
  std::shared_ptr<Transport> transport;
  std::unique_ptr<Device> kernels;
  Context context{*transport, *kernels};
};

// What a group keeps for its accelerators. Each part is made on first use.
class Devices {
 public:
  // Without `makeNccl`, device tensors go over `host`.
  Devices(Accelerator accelerator, std::function<NcclParts()> makeNccl,
          std::shared_ptr<Transport> host);

  const Accelerator& accelerator() const { return accelerator_; }
  bool usesNccl() const { return static_cast<bool>(makeNccl_); }

  // Null for the CPU and wherever else NCCL is not to be used. Throws for unsupported devices.
  std::shared_ptr<Nccl> ncclFor(c10::Device device, std::chrono::milliseconds timeout);
  // Null until made.
  std::shared_ptr<Nccl> nccl() const;
  // After ncclFor(). Throws if the build has no kernels.
  std::shared_ptr<SideStream> sideStream(c10::Device device);

  // Not while calls are in flight.
  int64_t scratchBytes() const;
  // NCCL gets `grace` to end in good order, or else is aborted.
  void shutdown(bool failed, std::chrono::milliseconds grace);

 private:
  Accelerator accelerator_;
  std::function<NcclParts()> makeNccl_;
  std::shared_ptr<Transport> host_;

  mutable std::mutex mutex_;
  std::shared_ptr<Nccl> nccl_;
  std::map<c10::DeviceIndex, std::shared_ptr<SideStream>> sideStreams_;
};

}  // namespace adasum
