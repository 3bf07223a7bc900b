#pragma once

#include "backend/device_collectives.h"
#include "backend/host_collectives.h"
#include "backend/reducer.h"
#include "backend/watchdog.h"

namespace adasum {

// The c10d backend. It hands Adasum and grouped calls to the Reducer, and the standard ones to
// Gloo or NCCL. backend.cpp has its life cycle and routing.cpp its calls.
class Backend final : public c10d::Backend {
 public:
  using Split = std::function<BackendPtr(const c10::intrusive_ptr<c10d::Store>& store,
                                         const std::vector<int>& ranks, const std::string& name,
                                         std::chrono::milliseconds timeout)>;

  // Gloo and NCCL are made in Python, since not every build of torch ships their headers.
  struct Setup {
    c10::intrusive_ptr<c10d::Store> store;
    std::chrono::milliseconds timeout;
    Settings settings;
    BackendPtr native;                     // Gloo or MPI
    std::shared_ptr<Transport> transport;  // for host memory
    Accelerator accelerator;
    std::function<BackendPtr()> makeNccl;
    Split split;
  };

  explicit Backend(Setup setup);
  ~Backend() override;

  WorkPtr groupedAllReduce(Tensors tensors, GroupedOptions options);
  // For a grouped call that did not get that far.
  void countRefusal() { ++skipped_; }

#include "backend/calls.inc"
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool waitAllRanks) override;

  // batch_isend_irecv returns a Work for each message unless this is true, which NCCL needs.
  bool supportsCoalescing() const override { return device_.usesNccl(); }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  bool supportsSplitting() const override { return true; }
  BackendPtr split(const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
                   const c10::intrusive_ptr<Options>& options) override;
  void eagerConnectSingleDevice(at::Device device) override;

  const std::string getBackendName() const override { return "adasum"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return ledger_->sequence(); }
  c10d::ErrorType getError() override;
  void waitForPendingWorks() override;

  // All three must be called without the GIL, because they join threads that may need it.
  void shutdown() override;
  void abort() override;
  // Gives unfinished calls `patience` to finish, and aborts those that do not.
  void close(std::chrono::milliseconds patience);
  bool closed() const { return closed_; }

  int64_t scratchBytes();

 private:
  // Makes a call while holding issuing_, and adds it to the open batch.
  WorkPtr issue(const std::function<WorkPtr()>& call);
  WorkPtr delegate(Call call, const Tensors& inputs, const Tensors& outputs,
                   const std::function<WorkPtr(c10d::Backend&)>& make);
  WorkPtr delegateMessage(const Call& call, const Tensors& tensors, int tag,
                          const std::function<WorkPtr(c10d::Backend&)>& make);
  void flushNcclGroup();
  bool drain(Clock::time_point deadline);
  void disconnect();

  BackendPtr native_;
  std::shared_ptr<Transport> transport_;
  std::shared_ptr<Ledger> ledger_;
  c10::intrusive_ptr<HostCollectives> host_;
  DeviceCollectives device_;
  std::shared_ptr<Reducer> reducer_;
  std::optional<Watchdog> watchdog_;

  // Makes the order of sequence numbers the order in which calls reach Gloo, NCCL and the Reducer.
  std::mutex issuing_;
  std::optional<std::vector<WorkPtr>> batch_;
  std::atomic<int64_t> skipped_ = 0;  // see Request
  std::atomic<bool> closed_ = false;

  Split split_;
  c10::weak_intrusive_ptr<c10d::Store> lastSplitStore_{c10::intrusive_ptr<c10d::Store>()};
  BackendPtr lastSplit_;
};

}  // namespace adasum
