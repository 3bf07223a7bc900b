// Which part of the backend serves each call.
#include <c10/core/DeviceGuard.h>

#include "backend/c10d/backend.h"
#include "backend/ops/all_reduce.h"
#include "backend/ops/barrier.h"
#include "backend/tensors/memory.h"
#include "transport/gloo/gloo_transport.h"

namespace adasum {
namespace {

using c10d::OpType;
using Base = c10d::Backend;

Tensors flatten(const TensorLists& lists) {
  Tensors tensors;
  for (const Tensors& list : lists) {
    tensors.insert(tensors.end(), list.begin(), list.end());
  }
  return tensors;
}

bool hasNccl(Group& group, c10::Device device) {
  return group.devices().ncclFor(device, group.state()->timeout()) != nullptr;
}

template <class Options>
Call rooted(OpType type, const char* name, const Options& options) {
  const int64_t root = std::clamp<int64_t>(options.rootRank, INT_MIN, INT_MAX);
  return {.type = type, .name = name, .root = static_cast<int>(root)};
}

void checkRanksOf(const Call& call, int size) {
  using enum OpType;
  const bool isRooted =
      call.type == BROADCAST || call.type == REDUCE || call.type == GATHER || call.type == SCATTER;
  const int named = isRooted ? call.root : call.type == SEND || call.type == RECV ? call.peer : 0;
  TORCH_CHECK_VALUE(named >= 0 && named < size, "adasum: ", call.name, " names rank ", named,
                    ", but the group has the ranks 0 to ", size - 1);
}

template <class Argument>
void refuseAdasum(const Argument& argument, const char* call) {
  if constexpr (requires { argument.reduceOp; }) {
    TORCH_CHECK_VALUE(argument.reduceOp.op_ != kAdasumOp, "adasum: ", call,
                      " cannot take op=ADASUM here; all_reduce of one tensor and ",
                      "grouped_all_reduce can");
  }
}

void checkTag(int tag) {
  TORCH_CHECK_VALUE(tag < kReservedTag || tag > kReservedTag + kReservedTags,
                    "adasum: the tags from ", kReservedTag, " to ", kReservedTag + kReservedTags,
                    " are reserved");
}

c10::Device deviceOf(c10::ArrayRef<at::Tensor> tensors) {
  return tensors.empty() ? c10::Device(at::kCPU) : tensors[0].device();
}

// Where NCCL is in use. Events from outside a graph cannot be waited for in it.
void followEarlierCalls(Group& group, const Call& call, c10::ArrayRef<at::Tensor> inputs,
                        c10::ArrayRef<at::Tensor> outputs) {
  const c10::DeviceGuard guard(call.device);
  if (call.collective() && !group.devices().accelerator().capturing()) {
    group.engine().streamOrder().follow(call, StreamOrder::memoryOf(inputs, outputs));
  }
}

// NCCL would take a lazy view's bytes as they are, so it gets a copy, which it must only read.
void refuseLazyOutputs(const Call& call, c10::ArrayRef<at::Tensor> outputs, int rank) {
  const bool onlyRead =
      call.type == OpType::SEND || (call.type == OpType::BROADCAST && call.root == rank);
  TORCH_CHECK_TYPE(onlyRead || std::ranges::none_of(outputs, isLazy),
                   "adasum: on a GPU, a result cannot go to a lazily negated or conjugated view; "
                   "pass tensor.resolve_conj().resolve_neg(), and copy that back");
}

template <class Argument>
Argument withoutLazyViews(Argument argument) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    if (isLazy(argument)) {
      argument = argument.resolve_conj().resolve_neg();
    }
  } else if constexpr (std::is_same_v<Argument, Tensors> || std::is_same_v<Argument, TensorLists>) {
    for (auto& item : argument) {
      item = withoutLazyViews(std::move(item));
    }
  }
  return argument;
}

}  // namespace

template <class Make>
WorkPtr Backend::submit(const Call& call, bool endsHeld, const Make& make) {
  Batch* const batch = Batch::current(id_);
  try {
    const std::shared_ptr<Group> group = this->group();
    if (batch != nullptr && endsHeld) {
      batch->submitHeld();
    }
    WorkPtr work = group->attempt(call, [&] { return make(group, batch); });
    if (batch != nullptr && work) {
      batch->add(work);
    }
    return work;
  } catch (...) {
    // The coalescing manager does not end a batch that raised, and later calls would be held.
    Batch::take(id_).submitHeld();
    throw;
  }
}

// Kernels cannot run between the messages of an NCCL group, so it ends those.
WorkPtr Backend::groupedAllReduce(Tensors tensors, GroupedOptions options) {
  const Call call{OpType::ALLREDUCE, "all_reduce", deviceOf(tensors)};
  return submit(call, /*endsHeld=*/true, [&](const std::shared_ptr<Group>& group, Batch* batch) {
    options.awaited = options.awaited && batch == nullptr;
    return submitAllReduce(group->engine(), group->devices(), std::move(tensors), options);
  });
}

void Backend::refuse(const Tensors& tensors, const std::exception_ptr& error) {
  submit({OpType::ALLREDUCE, "all_reduce", deviceOf(tensors)}, /*endsHeld=*/true,
         [&](const auto&...) -> WorkPtr { std::rethrow_exception(error); });
}

template <class Method, class... Arguments>
WorkPtr Backend::route(Call call, c10::ArrayRef<at::Tensor> inputs,
                       c10::ArrayRef<at::Tensor> outputs, Method method, Arguments&... arguments) {
  const c10::ArrayRef<at::Tensor> tensors = inputs.empty() ? outputs : inputs;
  call.device = deviceOf(tensors);
  return submit(call, /*endsHeld=*/false, [&](const std::shared_ptr<Group>& group, Batch* batch) {
    TORCH_CHECK_VALUE(!tensors.empty(), "adasum: ", call.name, " got no tensors");
    const bool usesNccl = hasNccl(*group, call.device);
    checkHaveMemory(inputs);
    checkHaveMemory(outputs);
    checkRanksOf(call, size_);
    (refuseAdasum(arguments, call.name), ...);
    if constexpr ((std::is_same_v<Arguments, int> || ...)) {
      checkTag(std::get<sizeof...(arguments) - 1>(std::tie(arguments...)));
    }
    if (usesNccl) {
      followEarlierCalls(*group, call, inputs, outputs);
    }
    // NCCL has neither sparse tensors nor that call.
    if (!usesNccl || tensors[0].is_sparse() || call.type == OpType::ALLGATHER_COALESCED) {
      return (group->hostCalls().*method)(arguments...);
    }
    refuseLazyOutputs(call, outputs, rank_);
    // With copies of the arguments, since a batch may hold it.
    auto makeOn = [method, ... copies = withoutLazyViews(arguments)](Base& nccl) mutable {
      return (nccl.*method)(copies...);
    };
    StandardCall standard{call, inputs.vec(), outputs.vec(), std::move(makeOn)};
    if (batch == nullptr) {
      return submitToNccl(group->engine(), group->devices(), std::move(standard));
    }
    batch->hold(group, std::move(standard));
    return WorkPtr();  // as NCCL does for a call that joins a group
  });
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (options.reduceOp.op_ == kAdasumOp && tensors.size() == 1) {
    return groupedAllReduce(
        tensors, {.op = options.reduceOp, .timeout = options.timeout, .awaited = !options.asyncOp});
  }
  return route({OpType::ALLREDUCE, "all_reduce"}, tensors, tensors, &Base::allreduce, tensors,
               options);
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& options) {
  if (options.reduceOp.op_ != kAdasumOp && std::ranges::any_of(tensors, &at::Tensor::is_sparse)) {
    return route({OpType::ALLREDUCE_COALESCED, "all_reduce"}, tensors, tensors,
                 &Base::allreduce_coalesced, tensors, options);
  }
  if (tensors.empty() || !tensors[0].is_cuda() || !supportsCoalescing() ||
      !ncclCoalesces(tensors, options.reduceOp)) {
    return groupedAllReduce(
        tensors, {.op = options.reduceOp, .timeout = options.timeout, .awaited = !options.asyncOp});
  }
  // It may have to copy after NCCL's launch, and so cannot join an NCCL group.
  const Call call{OpType::ALLREDUCE_COALESCED, "all_reduce", tensors[0].device()};
  return submit(call, /*endsHeld=*/true, [&](const std::shared_ptr<Group>& group, Batch*) {
    checkHaveMemory(tensors);
    group->devices().ncclFor(call.device, group->state()->timeout());
    followEarlierCalls(*group, call, tensors, {});
    return coalesceOnNccl(group->engine(), group->devices(), call, tensors, options);
  });
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return route(rooted(OpType::BROADCAST, "broadcast", options), tensors, tensors, &Base::broadcast,
               tensors, options);
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return route(rooted(OpType::REDUCE, "reduce", options), tensors, tensors, &Base::reduce, tensors,
               options);
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& options) {
  return route({OpType::ALLGATHER, "all_gather"}, inputs, flatten(outputs), &Base::allgather,
               outputs, inputs, options);
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  return route({OpType::_ALLGATHER_BASE, "all_gather"}, input, output, &Base::_allgather_base,
               output, input, options);
}

WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  return route({OpType::ALLGATHER_COALESCED, "all_gather"}, inputs, flatten(outputs),
               &Base::allgather_coalesced, outputs, inputs, options);
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  return route({OpType::COALESCED, "all_gather"}, inputs, outputs,
               &Base::allgather_into_tensor_coalesced, outputs, inputs, options);
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  return route(rooted(OpType::GATHER, "gather", options), inputs, flatten(outputs), &Base::gather,
               outputs, inputs, options);
}

#if ADASUM_HAS_GATHER_INTO_TENSOR
WorkPtr Backend::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                    const c10d::GatherOptions& options) {
  return route(rooted(OpType::GATHER, "gather", options), input,
               rank_ == options.rootRank ? Tensors{output} : Tensors{}, &Base::gather_into_tensor,
               output, input, options);
}
#endif

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ScatterOptions& options) {
  return route(rooted(OpType::SCATTER, "scatter", options), flatten(inputs), outputs,
               &Base::scatter, outputs, inputs, options);
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& options) {
  return route({OpType::REDUCE_SCATTER, "reduce_scatter"}, flatten(inputs), outputs,
               &Base::reduce_scatter, outputs, inputs, options);
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  return route({OpType::_REDUCE_SCATTER_BASE, "reduce_scatter"}, input, output,
               &Base::_reduce_scatter_base, output, input, options);
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  return route({OpType::COALESCED, "reduce_scatter"}, inputs, outputs,
               &Base::reduce_scatter_tensor_coalesced, outputs, inputs, options);
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<int64_t>& outputSplits,
                               std::vector<int64_t>& inputSplits,
                               const c10d::AllToAllOptions& options) {
  return route({OpType::ALLTOALL_BASE, "all_to_all"}, input, output, &Base::alltoall_base, output,
               input, outputSplits, inputSplits, options);
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  return route({OpType::ALLTOALL, "all_to_all"}, inputs, outputs, &Base::alltoall, outputs, inputs,
               options);
}

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  return route({OpType::SEND, "send", at::kCPU, peer}, tensors, tensors, &Base::send, tensors, peer,
               tag);
}

WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  return route({OpType::RECV, "recv", at::kCPU, peer}, tensors, tensors, &Base::recv, tensors, peer,
               tag);
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return route({OpType::RECVANYSOURCE, "recv"}, tensors, tensors, &Base::recvAnysource, tensors,
               tag);
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  const Call call{OpType::BARRIER, "barrier"};
  return submit(call, /*endsHeld=*/false, [&](const std::shared_ptr<Group>& group, Batch* batch) {
    return submitBarrier(group->engine(), options.timeout, !options.asyncOp && batch == nullptr);
  });
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool waitAllRanks) {
  const auto group = this->group();
  // Gloo's own goes first, and not behind earlier calls, so that a missing rank is named in its
  // words and within this call's own timeout. Over MPI, ours names it.
  if (group->gloo()) {
    group->gloo()->monitoredBarrier(options, waitAllRanks);
  }
  submitBarrier(group->engine(), options.timeout, /*awaited=*/true)->wait();
}

}  // namespace adasum
