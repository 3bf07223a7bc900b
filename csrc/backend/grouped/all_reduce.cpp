#include "backend/grouped/all_reduce.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

namespace adasum {
namespace {

using RequestPtr = std::shared_ptr<const Request>;

HostBody onCpu(const Schedule& schedule, RequestPtr request, bool awaited) {
  auto run = [&schedule, request = std::move(request),
              threads = at::get_num_threads()](const HostBody::Arguments& call) {
    // torch.set_num_threads() does not reach threads that already run.
    if (at::get_num_threads() != threads) {
      at::init_num_threads();
    }
    request->run(call.context, [&](std::span<const Payload> payloads) {
      schedule.agreeAndReduce(call.context, call.signature, payloads, request->reduction(),
                              call.agreed);
    });
  };
  return {.run = std::move(run), .comparesSignatures = true, .awaited = awaited};
}

void enqueueReduction(const Schedule& schedule, const Request& request, SideStream& side) {
  request.run(side.context, [&](std::span<const Payload> payloads) {
    for (const Payload& payload : payloads) {
      schedule.reduce(side.context, payload, request.reduction());
    }
  });
}

HostBody throughHost(const Schedule& schedule, const RequestPtr& request,
                     const std::shared_ptr<SideStream>& side) {
  const auto inputsReady = std::make_shared<Fence>(request->device());
  return {[&schedule, request, side, inputsReady](const HostBody::Arguments&) {
    const c10::StreamGuard guard(side->stream);
    inputsReady->blockCurrentStream();
    enqueueReduction(schedule, *request, *side);
    side->stream.synchronize();
  }};
}

// The side stream must be the current one by the time the body runs.
StreamBody overNccl(const Schedule& schedule, const RequestPtr& request,
                    const std::shared_ptr<SideStream>& side, const BackendPtr& nccl,
                    bool keptByCaller) {
  const auto inputsReady = std::make_shared<Fence>(request->device());
  return {[&schedule, request, side, nccl, inputsReady,
           keptByCaller](const std::function<void()>& waitForAgreement) {
    inputsReady->blockCurrentStream();
    if (!std::exchange(side->connected, true)) {
      // A communicator that is still starting cannot be aborted, so this once the ranks agree
      // first.
      waitForAgreement();
      // NCCL starts a communicator only in a call that all ranks make together.
      Tensors token{at::zeros({1}, at::device(request->device()))};
      nccl->allreduce(token)->synchronize();
    }
    const c10::impl::VirtualGuardImpl streams(request->device().type());
    for (const at::Tensor& tensor : request->tensors()) {
      if (!keptByCaller) {
        streams.recordDataPtrOnStream(tensor.storage().data_ptr(), side->stream);
      }
    }
    if (const auto& norms = request->norms()) {
      streams.recordDataPtrOnStream(norms->storage().data_ptr(), side->stream);
    }
    enqueueReduction(schedule, *request, *side);
    return WorkPtr();
  }};
}

}  // namespace

WorkPtr submitAllReduce(Engine& engine, Devices& devices, Tensors tensors,
                        const GroupedOptions& options) {
  const bool scatters = options.onMesh.mesh && options.onMesh.mesh->shards() > 1;
  const Call call{scatters ? c10d::OpType::REDUCE_SCATTER : c10d::OpType::ALLREDUCE,
                  scatters                      ? "reduce_scatter(ADASUM)"
                  : options.op.op_ == kAdasumOp ? "all_reduce(ADASUM)"
                                                : "grouped_all_reduce",
                  tensors.empty() ? c10::Device(at::kCPU) : tensors[0].device()};
  if (tensors.empty()) {
    return engine.skip(call);
  }
  // Whatever throws from here on has either refused the call or broken the group.
  auto countRefusal = c10::make_scope_exit([&] { engine.countSkipped(); });
  const auto request = std::make_shared<const Request>(std::move(tensors), options);
  Task task{call, request->tensors(), request->tensors(), request->signature(),
            {},   options.timeout};

  c10::OptionalDeviceGuard deviceGuard;
  c10::OptionalStreamGuard streamGuard;
  if (call.device.is_cpu()) {
    task.body = onCpu(engine.schedule(), request, options.awaited);
  } else {
    const BackendPtr nccl = devices.ncclFor(call.device, engine.state().timeout());
    deviceGuard.reset_device(call.device);
    TORCH_CHECK(!devices.accelerator().capturing(),
                "adasum: Adasum and grouped calls cannot be captured in a CUDA graph");
    const auto side = devices.sideStream(call.device);
    if (nccl) {
      // FSDP2 holds its buffers until its stream has waited. Recording them as well would put off
      // their reuse until the GPU has caught up with the host, so they would pile up.
      const bool keptByCaller = options.onMesh.mesh && options.awaited;
      task.body = overNccl(engine.schedule(), request, side, nccl, keptByCaller);
      streamGuard.reset_stream(side->stream);
    } else {
      task.body = throughHost(engine.schedule(), request, side);
    }
  }
  WorkPtr work = engine.submit(std::move(task));
  countRefusal.release();
  return work;
}

}  // namespace adasum
