#pragma once

#include "backend/standard/library_calls.h"

namespace adasum {

// The standard calls over Gloo or MPI, with their gaps filled: any strides and device, AVG, and
// every dtype in calls that only move data.
class HostCalls final : public c10d::Backend {
 public:
  HostCalls(LibraryCalls& calls, BackendPtr library, bool movesDeviceMemory);

#include "backend/standard/calls.inc"

 private:
  WorkPtr submit(const Call& call, Staging staging, const std::function<WorkPtr()>& post);
  // One allreduce for each of `parts`.
  WorkPtr submitAllReduces(const Call& call, Staging staging, TensorLists parts,
                           c10d::AllreduceOptions options);
  WorkPtr submitReduceScatters(const Call& call, Staging staging, const Tensors& outputs,
                               const TensorLists& inputs,
                               const c10d::ReduceScatterOptions& options);
  Tensors splitByRank(const at::Tensor& whole, const at::Tensor& part, const char* call) const;

  LibraryCalls& calls_;
  BackendPtr library_;
  bool movesDeviceMemory_;
};

}  // namespace adasum
