#pragma once

#include "backend/accelerator.h"
#include "backend/work.h"

namespace adasum {

// The standard calls over NCCL, which starts on first use.
class DeviceCollectives {
 public:
  // Without `makeNccl`, device tensors go through the host.
  DeviceCollectives(std::shared_ptr<Ledger> ledger, Accelerator accelerator,
                    std::function<BackendPtr()> makeNccl);

  bool usesNccl() const { return static_cast<bool>(makeNccl_); }
  // Null for the CPU and wherever else NCCL is not to be used. Throws for unsupported devices.
  BackendPtr start(c10::Device device);
  // Null until started.
  BackendPtr nccl() const;
  void shutdown(bool failed);

  // `issue` makes the call on NCCL. Returns null if the call joins a group, as NCCL does.
  WorkPtr run(const Call& call, const Tensors& inputs, const Tensors& outputs, bool grouped,
              const std::function<WorkPtr()>& issue);
  // Launches the open group, if there is one.
  WorkPtr endGroup();

 private:
  struct Group {
    Call call;
    Tensors inputs;
    Tensors outputs;
  };

  WorkPtr follow(const Call& call, const Tensors& inputs, const Tensors& outputs,
                 const WorkPtr& native);

  std::shared_ptr<Ledger> ledger_;
  Accelerator accelerator_;
  std::function<BackendPtr()> makeNccl_;
  std::mutex starting_;
  mutable std::mutex mutex_;
  BackendPtr nccl_;
  std::optional<Group> group_;
};

}  // namespace adasum
