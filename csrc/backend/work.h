#pragma once

#include "backend/ledger.h"

namespace adasum {

// The user's handle on one call; docs/waiting.md defines what its methods do.
class Work final : public c10d::Work {
 public:
  Work(std::shared_ptr<Ledger> ledger, OperationPtr operation, const Tensors& inputs,
       Tensors outputs);

  bool isCompleted() override;
  bool isSuccess() const override;
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  Tensors result() override;
  void synchronize() override;
  bool wait(std::chrono::milliseconds timeout) override;
  void blockCurrentStream() override;
  FuturePtr getFuture() override;
  uint64_t getSequencenumber() const override;

  const OperationPtr& operation() const { return operation_; }
  void setSourceRank(int rank) { sourceRank_ = rank; }

  // Exactly one of these ends the work, and runs the future's callbacks.
  // The outputs are final, or the call has failed:
  void complete(const std::exception_ptr& error = nullptr);
  // The outputs will be final at the end of NCCL's work, or else of the current stream:
  void publishOnStream(const WorkPtr& native = {});

 private:
  void blockThread();
  void throwIfFailed() const;

  std::shared_ptr<Ledger> ledger_;
  OperationPtr operation_;
  Tensors outputs_;
  FuturePtr future_;
  std::atomic<int> sourceRank_;
};

// Whether this thread is running a callback of one of that group's futures.
bool insideCallbackOf(const Ledger& ledger);

// A future for a list of tensors that orders streams on `device`.
FuturePtr makeFuture(c10::Device device);

}  // namespace adasum
