#pragma once

#include "backend/device/devices.h"
#include "backend/engine/engine.h"

namespace adasum {

// A standard call that has yet to be made on Gloo, MPI or NCCL. It owns its arguments.
struct StandardCall {
  Call call;
  Tensors inputs;
  Tensors outputs;
  std::function<WorkPtr(c10d::Backend&)> makeOn;
};

// One that waits for the end of its batch, with the stream that was current when it was made.
struct HeldCall {
  StandardCall standard;
  c10::Stream stream;
};

WorkPtr submitToNccl(Engine& engine, Devices& devices, StandardCall standard);
// As one NCCL group, with one Work. `made` counts the calls that NCCL takes before any refusal.
WorkPtr submitToNccl(Engine& engine, Devices& devices, std::vector<HeldCall> batch,
                     std::shared_ptr<std::atomic<size_t>> made);

// Whether NCCL's own allreduce can serve a coalesced call. It then has NVLS, and can
// be captured in a graph.
bool ncclCoalesces(const Tensors& tensors, const c10d::ReduceOp& op);
WorkPtr coalesceOnNccl(Engine& engine, Devices& devices, const Call& call, const Tensors& tensors,
                       const c10d::AllreduceCoalescedOptions& options);

// Starts the device's communicator now, and not in its first call.
void startNccl(Engine& engine, Devices& devices, c10::Device device);

}  // namespace adasum
