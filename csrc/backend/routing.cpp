// Which part of the backend serves each call.
#include "backend/backend.h"
#include "backend/batch_work.h"
#include "transport/gloo_transport.h"

namespace adasum {
namespace {

using c10d::OpType;

Tensors flatten(const TensorLists& lists) {
  Tensors tensors;
  for (const Tensors& list : lists) {
    tensors.insert(tensors.end(), list.begin(), list.end());
  }
  return tensors;
}

void refuseAdasum(const c10d::ReduceOp& op, const char* call) {
  TORCH_CHECK_VALUE(op.op_ != kAdasumOp, "adasum: ", call,
                    " cannot take op=ADASUM; all_reduce and grouped_all_reduce can");
}

}  // namespace

WorkPtr Backend::issue(const std::function<WorkPtr()>& call) {
  const std::scoped_lock lock(issuing_);
  try {
    ledger_->throwIfBroken();
    TORCH_CHECK_WITH(DistBackendError, !closed_, "adasum: this group is being destroyed");
    WorkPtr work = call();
    if (batch_ && work) {
      batch_->push_back(work);
    }
    return work;
  } catch (...) {
    // The coalescing manager does not end a batch that raised, and NCCL would queue up for ever.
    batch_.reset();
    device_.endGroup();
    throw;
  }
}

void Backend::flushNcclGroup() {
  if (const WorkPtr work = device_.endGroup(); work && batch_) {
    batch_->push_back(work);
  }
}

void Backend::startCoalescing() {
  issue([&] {
    flushNcclGroup();
    batch_.emplace();
    return WorkPtr();
  });
}

WorkPtr Backend::endCoalescing() {
  const std::scoped_lock lock(issuing_);
  auto parts = std::exchange(batch_, std::nullopt).value_or(std::vector<WorkPtr>{});
  if (WorkPtr group = device_.endGroup()) {
    parts.push_back(std::move(group));
  }
  return parts.size() == 1 ? parts[0] : WorkPtr(c10::make_intrusive<BatchWork>(std::move(parts)));
}

WorkPtr Backend::groupedAllReduce(Tensors tensors, GroupedOptions options) {
  std::shared_ptr<Reducer> reducer;
  WorkPtr work = issue([&]() -> WorkPtr {
    const int64_t skipped = skipped_++;
    Call call{OpType::ALLREDUCE,
              options.op.op_ == kAdasumOp ? "all_reduce(ADASUM)" : "grouped_all_reduce"};
    if (tensors.empty()) {
      auto nothing = c10::make_intrusive<Work>(
          ledger_, std::make_shared<Operation>(call, 0, nullptr), tensors, tensors);
      nothing->complete();
      return nothing;
    }
    Request request(std::move(tensors), options, skipped);
    call.device = request.device();
    const BackendPtr nccl = device_.start(call.device);
    flushNcclGroup();  // kernels cannot run between the messages of an open group
    skipped_ = 0;
    reducer = reducer_;
    options.awaited = options.awaited && !batch_ && call.device.is_cpu();
    const auto timeout =
        options.timeout == c10d::kUnsetTimeout ? ledger_->timeout() : options.timeout;
    return reducer->submit(call, std::move(request), timeout, nccl, options.awaited);
  });
  if (reducer) {
    reducer->proceed(options.awaited);
  }
  return work;
}

WorkPtr Backend::delegate(Call call, const Tensors& inputs, const Tensors& outputs,
                          const std::function<WorkPtr(c10d::Backend&)>& make) {
  return issue([&] {
    const Tensors& tensors = inputs.empty() ? outputs : inputs;
    TORCH_CHECK_VALUE(!tensors.empty(), "adasum: ", call.name, " got no tensors");
    call.device = tensors[0].device();
    const BackendPtr nccl = device_.start(call.device);
    // NCCL has no sparse tensors.
    if (!nccl || tensors[0].is_sparse()) {
      return make(*host_);
    }
    return device_.run(call, inputs, outputs, batch_.has_value(), [&] { return make(*nccl); });
  });
}

WorkPtr Backend::delegateMessage(const Call& call, const Tensors& tensors, int tag,
                                 const std::function<WorkPtr(c10d::Backend&)>& make) {
  return delegate(call, tensors, tensors, [&](c10d::Backend& to) {
    TORCH_CHECK_VALUE(tag < kReservedTag || tag > kReservedTag + kReservedTags,
                      "adasum: the tags from ", kReservedTag, " to ", kReservedTag + kReservedTags,
                      " are reserved");
    return make(to);
  });
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (options.reduceOp.op_ == kAdasumOp) {
    skipped_ += tensors.size() == 1 ? 0 : 1;
    TORCH_CHECK_VALUE(tensors.size() == 1, "adasum: all_reduce takes one tensor; for several, use ",
                      "torch_adasum.grouped_all_reduce");
    return groupedAllReduce(
        tensors, {.op = options.reduceOp, .timeout = options.timeout, .awaited = !options.asyncOp});
  }
  return delegate({OpType::ALLREDUCE, "all_reduce"}, tensors, tensors,
                  [&](c10d::Backend& to) { return to.allreduce(tensors, options); });
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& options) {
  if (isGroupable(tensors, options.reduceOp)) {
    return groupedAllReduce(
        tensors, {.op = options.reduceOp, .timeout = options.timeout, .awaited = !options.asyncOp});
  }
  return delegate({OpType::ALLREDUCE_COALESCED, "all_reduce"}, tensors, tensors,
                  [&](c10d::Backend& to) { return to.allreduce_coalesced(tensors, options); });
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return delegate({OpType::BROADCAST, "broadcast"}, tensors, tensors,
                  [&](c10d::Backend& to) { return to.broadcast(tensors, options); });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return delegate({OpType::REDUCE, "reduce"}, tensors, tensors, [&](c10d::Backend& to) {
    refuseAdasum(options.reduceOp, "reduce");
    return to.reduce(tensors, options);
  });
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& options) {
  return delegate({OpType::ALLGATHER, "all_gather"}, inputs, flatten(outputs),
                  [&](c10d::Backend& to) { return to.allgather(outputs, inputs, options); });
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  return delegate({OpType::_ALLGATHER_BASE, "all_gather"}, {input}, {output},
                  [&](c10d::Backend& to) { return to._allgather_base(output, input, options); });
}

WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  // NCCL lacks this call, so device tensors go through the host.
  return issue([&] { return host_->allgather_coalesced(outputs, inputs, options); });
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  return delegate({OpType::COALESCED, "all_gather"}, inputs, outputs, [&](c10d::Backend& to) {
    return to.allgather_into_tensor_coalesced(outputs, inputs, options);
  });
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  return delegate({OpType::GATHER, "gather"}, inputs, flatten(outputs),
                  [&](c10d::Backend& to) { return to.gather(outputs, inputs, options); });
}

#if ADASUM_HAS_GATHER_INTO_TENSOR
WorkPtr Backend::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                    const c10d::GatherOptions& options) {
  return delegate({OpType::GATHER, "gather"}, {input},
                  rank_ == options.rootRank ? Tensors{output} : Tensors{},
                  [&](c10d::Backend& to) { return to.gather_into_tensor(output, input, options); });
}
#endif

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ScatterOptions& options) {
  return delegate({OpType::SCATTER, "scatter"}, flatten(inputs), outputs,
                  [&](c10d::Backend& to) { return to.scatter(outputs, inputs, options); });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& options) {
  return delegate({OpType::REDUCE_SCATTER, "reduce_scatter"}, flatten(inputs), outputs,
                  [&](c10d::Backend& to) {
                    refuseAdasum(options.reduceOp, "reduce_scatter");
                    return to.reduce_scatter(outputs, inputs, options);
                  });
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  return delegate({OpType::_REDUCE_SCATTER_BASE, "reduce_scatter"}, {input}, {output},
                  [&](c10d::Backend& to) {
                    refuseAdasum(options.reduceOp, "reduce_scatter");
                    return to._reduce_scatter_base(output, input, options);
                  });
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  return delegate({OpType::COALESCED, "reduce_scatter"}, inputs, outputs, [&](c10d::Backend& to) {
    refuseAdasum(options.reduceOp, "reduce_scatter");
    return to.reduce_scatter_tensor_coalesced(outputs, inputs, options);
  });
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<int64_t>& outputSplits,
                               std::vector<int64_t>& inputSplits,
                               const c10d::AllToAllOptions& options) {
  return delegate({OpType::ALLTOALL_BASE, "all_to_all"}, {input}, {output}, [&](c10d::Backend& to) {
    return to.alltoall_base(output, input, outputSplits, inputSplits, options);
  });
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  return delegate({OpType::ALLTOALL, "all_to_all"}, inputs, outputs,
                  [&](c10d::Backend& to) { return to.alltoall(outputs, inputs, options); });
}

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  return delegateMessage({OpType::SEND, "send", at::kCPU, peer}, tensors, tag,
                         [&](c10d::Backend& to) { return to.send(tensors, peer, tag); });
}

WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  return delegateMessage({OpType::RECV, "recv", at::kCPU, peer}, tensors, tag,
                         [&](c10d::Backend& to) { return to.recv(tensors, peer, tag); });
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return delegateMessage({OpType::RECVANYSOURCE, "recv"}, tensors, tag,
                         [&](c10d::Backend& to) { return to.recvAnysource(tensors, tag); });
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  return issue([&] { return host_->barrier(options); });
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool waitAllRanks) {
  issue([&] {
    native_->monitoredBarrier(options, waitAllRanks);
    return WorkPtr();
  });
  // Only now, so that a missing rank is named within this call's own timeout.
  barrier(options)->wait();
}

}  // namespace adasum
