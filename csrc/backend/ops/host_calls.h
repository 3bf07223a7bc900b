#pragma once

#include "backend/ops/host_call.h"
#include "backend/ops/point_to_point.h"

namespace adasum {

// The standard calls that do not go to NCCL, for tensors of any strides and device. They check
// their arguments here, in host_moves.cpp and host_reductions.cpp, and run on our own schedules.
class HostCalls final : public c10d::Backend {
 public:
  HostCalls(Engine& engine, PointToPoint& messages, const Transport& transport)
      : c10d::Backend(transport.rank(), transport.size()),
        engine_(engine),
        messages_(messages),
        movesDeviceMemory_(transport.traits().takesDeviceMemory) {}

#include "backend/ops/calls.inc"

 private:
  HostCall::Ptr beginMove(c10d::OpType type, const char* name) const {
    return std::make_shared<HostCall>(type, name, movesDeviceMemory_);
  }
  // Adds the outputs for one more input of an all-gather.
  void addGathered(HostCall& call, const at::Tensor& input, const Tensors& parts) const;
  WorkPtr submitAllGather(HostCall::Ptr call, const Tensors& inputs,
                          const c10d::AllgatherOptions& options);
  WorkPtr submitGather(HostCall::Ptr call, const at::Tensor& input,
                       const c10d::GatherOptions& options);

  Engine& engine_;
  PointToPoint& messages_;
  bool movesDeviceMemory_;
};

}  // namespace adasum
