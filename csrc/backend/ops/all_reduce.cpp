#include "backend/ops/all_reduce.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

namespace adasum {
namespace {

using RequestPtr = std::shared_ptr<const Request>;

HostBody onCpu(const Schedule& schedule, RequestPtr request, bool awaited) {
  auto run = [&schedule, request = std::move(request)](const HostBody::Arguments& call) {
    Rounds rounds(call.context, schedule, call.signature, call.agreed);
    request->run(call.context, [&rounds](const Payload& payload, const Reduction& reduction) {
      allReduce(rounds, payload, reduction);
    });
  };
  return {.run = std::move(run), .comparesSignatures = true, .awaited = awaited};
}

void enqueueReduction(const Schedule& schedule, const Request& request, SideStream& side) {
  request.run(side.context, [&](const Payload& payload, const Reduction& reduction) {
    schedule.reduce(side.context, payload, reduction);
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

// So that the allocator hands their memory out again only once `stream` is done with it.
void recordOn(c10::Stream stream, c10::ArrayRef<at::Tensor> tensors) {
  const c10::impl::VirtualGuardImpl streams(stream.device_type());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (i == 0 || !tensors[i].is_alias_of(tensors[i - 1])) {
      streams.recordDataPtrOnStream(tensors[i].storage().data_ptr(), stream);
    }
  }
}

// The side stream must be the current one by the time the body runs.
StreamBody overNccl(const Schedule& schedule, const RequestPtr& request,
                    const std::shared_ptr<SideStream>& side, std::shared_ptr<Nccl> nccl,
                    const Accelerator& accelerator, bool keptByCaller) {
  const auto inputsReady = std::make_shared<Fence>(request->device());
  const auto enqueue = [&schedule, request, side, inputsReady,
                        keptByCaller](const Nccl::KeepWaiting& keepWaiting) {
    const auto buffers =
        std::make_shared<std::pair<RequestPtr, std::shared_ptr<SideStream>>>(request, side);
    side->overNccl->beginCall(keepWaiting, buffers);
    inputsReady->blockCurrentStream();
    if (!keptByCaller) {
      recordOn(side->stream, request->tensors());
    }
    if (const auto& norms = request->norms()) {
      recordOn(side->stream, *norms);
    }
    enqueueReduction(schedule, *request, *side);
    return WorkPtr();
  };
  const auto isIdle = [inputsReady, &accelerator] {
    accelerator.ignoreCaptures();
    return inputsReady->reached();
  };
  return {.nccl = std::move(nccl), .enqueue = enqueue, .deviceIsIdle = isIdle};
}

}  // namespace

WorkPtr submitAllReduce(Engine& engine, Devices& devices, Tensors tensors,
                        const GroupedOptions& options) {
  const Mesh* mesh = options.gradients.mesh.get();
  const bool scatters = mesh != nullptr && mesh->shards() > 1;
  const Call call{.type = scatters ? c10d::OpType::REDUCE_SCATTER : c10d::OpType::ALLREDUCE,
                  .name = scatters                      ? "reduce_scatter(ADASUM)"
                          : options.op.op_ == kAdasumOp ? "all_reduce(ADASUM)"
                                                        : "grouped_all_reduce",
                  .device = tensors.empty() ? c10::Device(at::kCPU) : tensors[0].device(),
                  .grouped = true};
  if (tensors.empty()) {
    return engine.skip(call);
  }
  TORCH_CHECK(mesh == nullptr || mesh->ranks() == engine.size(),
              "adasum: the group's members changed during this step");
  const auto request = std::make_shared<const Request>(std::move(tensors), options, call.name);
  Task task{call, request->tensors(), request->tensors(), request->signature(),
            {},   options.timeout,    options.futureValue};

  const auto submit = [&](auto body) {
    task.body = std::move(body);
    return engine.submit(std::move(task));
  };
  if (call.device.is_cpu()) {
    return submit(onCpu(engine.schedule(), request, options.awaited));
  }

  const auto nccl = devices.ncclFor(call.device, engine.state().timeout());
  const c10::DeviceGuard deviceGuard(call.device);
  TORCH_CHECK(!devices.accelerator().capturing(),
              "adasum: Adasum and grouped calls cannot be captured in a CUDA graph");
  const auto side = devices.sideStream(call.device);
  if (!nccl) {
    return submit(throughHost(engine.schedule(), request, side));
  }
  engine.streamOrder().follow(call, StreamOrder::memoryOf(request->tensors()));
  // FSDP2 holds its buffers until its stream has waited. Recording them as well would put off
  // their reuse until the GPU has caught up with the host, so they would pile up.
  const bool keptByCaller = mesh != nullptr && options.awaited;
  StreamBody body =
      overNccl(engine.schedule(), request, side, nccl, devices.accelerator(), keptByCaller);
  const c10::StreamGuard streamGuard(side->stream);
  return submit(std::move(body));
}

}  // namespace adasum
