#include "backend/ops/nccl_calls.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include <bit>

#include "backend/tensors/overlap.h"

namespace adasum {
namespace {

Nccl::Link linkOf(const StandardCall& standard, bool batched) {
  const auto& [call, inputs, outputs, makeOn] = standard;
  Nccl::Link link{call.type, call.collective() ? call.root : call.peer,
                  batched && !call.collective(), call.name};
  size_t bytes = 0;
  for (const at::Tensor& tensor : inputs.empty() ? outputs : inputs) {
    bytes += tensor.numel() * tensor.element_size();
    link.dtype = tensor.scalar_type();
  }
  link.sizeBits = static_cast<int>(std::bit_width(bytes));
  return link;
}

WorkPtr submitOver(std::span<const Nccl::Link> links, Engine& engine, Devices& devices,
                   StandardCall standard, bool tracked = true) {
  const std::shared_ptr<Nccl> nccl = devices.nccl();
  const c10::DeviceGuard guard(standard.call.device);
  // A capture belongs to its thread, and events inside a graph cannot be asked about.
  const bool captured = devices.accelerator().capturing();
  const auto enqueue = [&](const Nccl::KeepWaiting& keepWaiting) {
    const auto work = std::make_shared<WorkPtr>();
    nccl->run(
        standard.call.device, captured ? links.first(0) : links,
        [work, nccl, makeOn = std::move(standard.makeOn)] { *work = makeOn(nccl->backend()); },
        keepWaiting);
    return *work;
  };
  return engine.submit({.call = standard.call,
                        .inputs = standard.inputs,
                        .outputs = std::move(standard.outputs),
                        .body = StreamBody{nccl, enqueue, tracked && !captured}});
}

}  // namespace

WorkPtr submitToNccl(Engine& engine, Devices& devices, StandardCall standard) {
  const std::array links{linkOf(standard, /*batched=*/false)};
  return submitOver(links, engine, devices, std::move(standard));
}

WorkPtr submitToNccl(Engine& engine, Devices& devices, std::vector<HeldCall> batch,
                     std::shared_ptr<std::atomic<size_t>> made) {
  StandardCall whole{batch[0].standard.call};
  std::vector<Nccl::Link> links;
  for (const auto& [part, stream] : batch) {
    whole.call = part.call.collective() ? part.call : whole.call;
    std::ranges::copy(part.inputs, std::back_inserter(whole.inputs));
    std::ranges::copy(part.outputs, std::back_inserter(whole.outputs));
    links.push_back(linkOf(part, /*batched=*/true));
  }
  // As one call, it also takes the place of earlier ones on its messages' tensors, and on the
  // memory between parts of one buffer.
  if (const c10::StreamGuard guard(batch[0].stream);
      whole.call.collective() && !devices.accelerator().capturing()) {
    engine.streamOrder().follow(whole.call, StreamOrder::memoryOf(whole.inputs, whole.outputs));
  }
  const auto refusal = std::make_shared<std::exception_ptr>();
  whole.makeOn = [batch = std::move(batch), made = std::move(made), refusal](c10d::Backend& nccl) {
    nccl.startCoalescing();
    try {
      for (const HeldCall& held : batch) {
        const c10::StreamGuard guard(held.stream);
        held.standard.makeOn(nccl);
        ++*made;
      }
    } catch (...) {
      *refusal = std::current_exception();
    }
    try {
      return nccl.endCoalescing();
    } catch (...) {
      // Torch's NCCL backend would take every later call for a part of this group.
      throw Error(failureOf(std::current_exception()));
    }
  };
  // The calls before a refused one have been launched, and must be tracked like any other.
  WorkPtr work = submitOver(links, engine, devices, std::move(whole));
  if (*refusal) {
    std::rethrow_exception(*refusal);
  }
  return work;
}

bool ncclCoalesces(const Tensors& tensors, const c10d::ReduceOp& op) {
  using enum c10d::ReduceOp::RedOpType;
  const auto kind = op.op_;
  const auto served = [&](const at::Tensor& tensor) {
    const at::ScalarType type = tensor.scalar_type();
    return type == tensors[0].scalar_type() && tensor.device() == tensors[0].device() &&
           type != at::kShort && !tensor.is_complex() &&
           ((kind != AVG && kind != PREMUL_SUM) || tensor.is_floating_point());
  };
  return kind != kAdasumOp && kind != BAND && kind != BOR && kind != BXOR &&
         std::ranges::all_of(tensors, served);
}

WorkPtr coalesceOnNccl(Engine& engine, Devices& devices, const Call& call, const Tensors& tensors,
                       const c10d::AllreduceCoalescedOptions& options) {
  checkNoOverlap(tensors);
  // Layouts may differ between ranks, so they must not decide where the call goes.
  const auto makeOn = [tensors, options](c10d::Backend& nccl) {
    const c10::InferenceMode inference;
    Tensors flat;
    bool copied = false;
    for (const at::Tensor& tensor : tensors) {
      copied |= !flat.emplace_back(tensor.resolve_neg().contiguous()).is_same(tensor);
    }
    c10d::AllreduceCoalescedOptions onThisStream = options;
    onThisStream.asyncOp = options.asyncOp && !copied;
    WorkPtr work = nccl.allreduce_coalesced(flat, onThisStream);
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (!flat[i].is_same(tensors[i])) {
        tensors[i].copy_(flat[i]);
      }
    }
    return copied ? WorkPtr() : work;
  };
  return submitToNccl(engine, devices, {call, tensors, tensors, makeOn});
}

void startNccl(Engine& engine, Devices& devices, c10::Device device) {
  const auto start = [device](c10d::Backend& nccl) {
    nccl.setBoundDeviceId(device);
    nccl.eagerConnectSingleDevice(device);
    return WorkPtr();
  };
  const StandardCall standard{{c10d::OpType::UNKNOWN, "connecting NCCL", device}, {}, {}, start};
  submitOver(std::array{linkOf(standard, /*batched=*/false)}, engine, devices, standard,
             /*tracked=*/false);
}

}  // namespace adasum
