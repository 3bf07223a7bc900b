#include "backend/device_collectives.h"

#include <c10/core/DeviceGuard.h>

namespace adasum {

DeviceCollectives::DeviceCollectives(std::shared_ptr<Ledger> ledger, Accelerator accelerator,
                                     std::function<BackendPtr()> makeNccl)
    : ledger_(std::move(ledger)),
      accelerator_(std::move(accelerator)),
      makeNccl_(std::move(makeNccl)) {}

BackendPtr DeviceCollectives::start(c10::Device device) {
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
  const std::scoped_lock starting(starting_);
  ledger_->throwIfBroken();
  if (makeNccl_ && !nccl()) {
    BackendPtr started = makeNccl_();
    started->setTimeout(ledger_->timeout());
    const std::scoped_lock lock(mutex_);
    nccl_ = std::move(started);
  }
  return nccl();
}

BackendPtr DeviceCollectives::nccl() const {
  const std::scoped_lock lock(mutex_);
  return nccl_;
}

void DeviceCollectives::shutdown(bool failed) {
  BackendPtr nccl;
  {
    const std::scoped_lock lock(starting_, mutex_);
    nccl = std::move(nccl_);
  }
  if (nccl) {
    // A communicator that was still starting has missed the first abort.
    failed ? nccl->abort() : nccl->shutdown();
  }
}

WorkPtr DeviceCollectives::run(const Call& call, const Tensors& inputs, const Tensors& outputs,
                               bool grouped, const std::function<WorkPtr()>& issue) {
  if (!grouped) {
    return follow(call, inputs, outputs, issue());
  }
  if (!group_) {
    nccl()->startCoalescing();
    group_ = Group{call, {}, {}};
  } else if (call.collective()) {
    group_->call = call;
  }
  issue();
  std::ranges::copy(inputs, std::back_inserter(group_->inputs));
  std::ranges::copy(outputs, std::back_inserter(group_->outputs));
  return {};
}

WorkPtr DeviceCollectives::endGroup() {
  const std::optional<Group> group = std::exchange(group_, std::nullopt);
  if (!group) {
    return {};
  }
  try {
    return follow(group->call, group->inputs, group->outputs, nccl()->endCoalescing());
  } catch (const std::exception& failure) {
    // Torch's NCCL backend would take every later call for a part of this group.
    ledger_->abort(causeOf(failure));
    throw;
  }
}

// NCCL returns no Work for a call that it ran on the current stream.
WorkPtr DeviceCollectives::follow(const Call& call, const Tensors& inputs, const Tensors& outputs,
                                  const WorkPtr& native) {
  const c10::DeviceGuard guard(call.device);
  auto fence = std::make_unique<Fence>(call.device);
  // Events inside a graph cannot be asked about, so such a call stays out of the ledger.
  const OperationPtr operation =
      accelerator_.capturing()
          ? std::make_shared<Operation>(call, ledger_->sequence(), std::move(fence))
          : ledger_->open(call, std::move(fence));
  auto work = c10::make_intrusive<Work>(ledger_, operation, inputs, outputs);
  work->publishOnStream(native);
  operation->finish();
  return work;
}

}  // namespace adasum
