#pragma once

#include <set>

#include "backend/work.h"
#include "transport/thread_pool.h"

namespace adasum {

class StandIns;

// The standard calls over Gloo or MPI, with their gaps filled: any strides and device, AVG, every
// dtype in calls that only move data, and for each call a Work that completes by itself.
class HostCollectives final : public c10d::Backend {
 public:
  HostCollectives(std::shared_ptr<Ledger> ledger, BackendPtr native, bool movesDeviceMemory);

  ThreadPool& waiters() { return waiters_; }
  // A receive from any rank belongs to no connection, so closing those does not end it.
  void cancelOpenReceives();

#include "backend/calls.inc"

 private:
  // Each opens our Work. It completes once Gloo's has and the stand-ins are written back.
  WorkPtr follow(Call call, StandIns standIns, const std::vector<WorkPtr>& natives);
  WorkPtr followMessage(Call call, StandIns standIns, const std::function<WorkPtr()>& post);
  void awaitOpenReceive(c10d::Work& native);
  void settle(Work& work, const StandIns& standIns, std::exception_ptr error);

  WorkPtr sumInPlace(Tensors& tensors, c10d::AllreduceOptions options, StandIns& standIns);
  WorkPtr reduceParts(const at::Tensor& output, const Tensors& parts,
                      const c10d::ReduceScatterOptions& options, StandIns& standIns);
  Tensors splitByRank(const at::Tensor& whole, const at::Tensor& part, const char* call) const;

  std::shared_ptr<Ledger> ledger_;
  BackendPtr native_;
  bool movesDeviceMemory_;
  std::mutex mutex_;
  std::set<c10d::Work*> openReceives_;  // from any rank
  // Gloo's sends and receives complete only inside wait(), so each needs a thread to wait on it.
  ThreadPool waiters_{"adasum-waiter", SIZE_MAX};
};

}  // namespace adasum
