#include "backend/standard/nccl_calls.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

namespace adasum {

WorkPtr submitToNccl(Engine& engine, Devices& devices, StandardCall standard) {
  const BackendPtr nccl = devices.nccl();
  const c10::DeviceGuard guard(standard.call.device);
  const auto enqueue = [&](const std::function<void()>& /*waitForAgreement*/) {
    return standard.makeOn(*nccl);
  };
  return engine.submit({.call = standard.call,
                        .inputs = standard.inputs,
                        .outputs = std::move(standard.outputs),
                        .body = StreamBody{enqueue, devices.accelerator().capturing()}});
}

WorkPtr submitToNccl(Engine& engine, Devices& devices, std::span<HeldCall> batch) {
  StandardCall whole{batch[0].standard.call};
  for (const auto& [part, stream] : batch) {
    whole.call = part.call.collective() ? part.call : whole.call;
    std::ranges::copy(part.inputs, std::back_inserter(whole.inputs));
    std::ranges::copy(part.outputs, std::back_inserter(whole.outputs));
  }
  std::exception_ptr refusal;
  whole.makeOn = [&](c10d::Backend& nccl) {
    nccl.startCoalescing();
    try {
      for (HeldCall& held : batch) {
        const c10::StreamGuard guard(held.stream);
        held.standard.makeOn(nccl);
      }
    } catch (...) {
      refusal = std::current_exception();
    }
    try {
      return nccl.endCoalescing();
    } catch (...) {
      // Torch's NCCL backend would take every later call for a part of this group.
      const Operation failed(whole.call, /*usesStream=*/false);
      engine.state().fail(failed, failureOf(std::current_exception()));
      throw;
    }
  };
  // The calls before a refused one have been launched, and must be tracked like any other.
  WorkPtr work = submitToNccl(engine, devices, whole);
  if (refusal) {
    std::rethrow_exception(refusal);
  }
  return work;
}

}  // namespace adasum
