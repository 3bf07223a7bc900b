// How each standard call maps onto Gloo's. host_progress.cpp follows them to their end.
#include "backend/host_collectives.h"

#include "backend/stand_ins.h"

namespace adasum {
namespace {

using c10d::OpType;
using enum StandIns::Use;

// Turns AVG, which Gloo lacks, into SUM, and says whether it did.
bool takeAverage(c10d::ReduceOp& op) {
  const bool average = op.op_ == c10d::ReduceOp::AVG;
  if (average) {
    op = c10d::ReduceOp::SUM;
  }
  return average;
}

void divideAfterwards(StandIns& standIns, const Tensors& tensors, int ranks) {
  standIns.then([tensors, ranks] {
    for (const at::Tensor& tensor : tensors) {
      // Integers round towards zero, as on NCCL.
      const bool whole = at::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
      whole ? tensor.div_(ranks, "trunc") : tensor.div_(ranks);
    }
  });
}

std::vector<int64_t> lengthsOf(const Tensors& tensors) {
  std::vector<int64_t> lengths(tensors.size());
  std::ranges::transform(tensors, lengths.begin(), &at::Tensor::numel);
  return lengths;
}

at::Tensor concatenate(Tensors tensors) {
  const at::NoGradGuard noGrad;
  for (at::Tensor& tensor : tensors) {
    TORCH_CHECK_TYPE(tensor.dtype() == tensors[0].dtype(), "adasum: a list mixes the dtypes ",
                     tensors[0].dtype(), " and ", tensor.dtype());
    tensor = tensor.view(-1);
  }
  return at::cat(tensors);
}

}  // namespace

Tensors HostCollectives::splitByRank(const at::Tensor& whole, const at::Tensor& part,
                                     const char* call) const {
  TORCH_CHECK_VALUE(whole.numel() == size_ * part.numel(), "adasum: ", call, " on ", size_,
                    " ranks pairs a tensor of ", part.numel(), " elements with one of ",
                    size_ * part.numel(), ", but got ", whole.numel());
  TORCH_CHECK_TYPE(whole.dtype() == part.dtype(), "adasum: ", call,
                   " needs one dtype for input and output, but got ", part.dtype(), " and ",
                   whole.dtype());
  std::vector<int64_t> sizes = part.sizes().vec();
  sizes.insert(sizes.begin(), size_);
  return whole.detach().view(sizes).unbind();
}

WorkPtr HostCollectives::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  StandIns standIns;
  Tensors data = movable(standIns.of(tensors, kUpdate));
  const WorkPtr native = native_->broadcast(data, options);
  return follow({OpType::BROADCAST, "broadcast"}, std::move(standIns), {native});
}

WorkPtr HostCollectives::sumInPlace(Tensors& tensors, c10d::AllreduceOptions options,
                                    StandIns& standIns) {
  Tensors data = standIns.of(tensors, kUpdate);
  if (takeAverage(options.reduceOp)) {
    divideAfterwards(standIns, data, size_);
  }
  return native_->allreduce(data, options);
}

WorkPtr HostCollectives::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  StandIns standIns;
  const WorkPtr native = sumInPlace(tensors, options, standIns);
  return follow({OpType::ALLREDUCE, "all_reduce"}, std::move(standIns), {native});
}

WorkPtr HostCollectives::allreduce_coalesced(Tensors& tensors,
                                             const c10d::AllreduceCoalescedOptions& options) {
  StandIns standIns;
  std::vector<WorkPtr> natives;
  for (const at::Tensor& tensor : tensors) {
    Tensors one{tensor};
    natives.push_back(sumInPlace(one, options, standIns));
  }
  return follow({OpType::ALLREDUCE_COALESCED, "all_reduce"}, std::move(standIns), natives);
}

WorkPtr HostCollectives::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  StandIns standIns;
  Tensors data = standIns.of(tensors, kUpdate);
  c10d::ReduceOptions plain = options;
  if (takeAverage(plain.reduceOp) && rank_ == options.rootRank) {
    divideAfterwards(standIns, data, size_);
  }
  const WorkPtr native = native_->reduce(data, plain);
  return follow({OpType::REDUCE, "reduce"}, std::move(standIns), {native});
}

WorkPtr HostCollectives::allgather(TensorLists& outputs, Tensors& inputs,
                                   const c10d::AllgatherOptions& options) {
  StandIns standIns(movesDeviceMemory_);
  TensorLists to = movable(standIns.of(outputs, kWrite));
  Tensors from = movable(standIns.of(inputs, kRead));
  const WorkPtr native = native_->allgather(to, from, options);
  return follow({OpType::ALLGATHER, "all_gather"}, std::move(standIns), {native});
}

WorkPtr HostCollectives::_allgather_base(at::Tensor& output, at::Tensor& input,
                                         const c10d::AllgatherOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr HostCollectives::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                             const c10d::AllgatherOptions& options) {
  StandIns standIns;
  TensorLists to = movable(standIns.of(outputs, kWrite));
  Tensors from = movable(standIns.of(inputs, kRead));
  const WorkPtr native = native_->allgather_coalesced(to, from, options);
  return follow({OpType::ALLGATHER_COALESCED, "all_gather"}, std::move(standIns), {native});
}

WorkPtr HostCollectives::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                         const c10d::AllgatherOptions& options) {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "adasum: each input needs one output");
  StandIns standIns(movesDeviceMemory_);
  const Tensors from = standIns.of(inputs, kRead);
  TensorLists to;
  for (size_t i = 0; i < from.size(); ++i) {
    to.push_back(splitByRank(standIns.of(outputs[i], kWrite), from[i], "all_gather"));
  }
  std::vector<WorkPtr> natives;
  for (size_t i = 0; i < from.size(); ++i) {
    TensorLists parts{movable(to[i])};
    Tensors own{movable(from[i])};
    natives.push_back(native_->allgather(parts, own, options));
  }
  return follow({OpType::_ALLGATHER_BASE, "all_gather"}, std::move(standIns), natives);
}

WorkPtr HostCollectives::gather(TensorLists& outputs, Tensors& inputs,
                                const c10d::GatherOptions& options) {
  StandIns standIns(movesDeviceMemory_);
  TensorLists to = movable(standIns.of(outputs, kWrite));
  Tensors from = movable(standIns.of(inputs, kRead));
  const WorkPtr native = native_->gather(to, from, options);
  return follow({OpType::GATHER, "gather"}, std::move(standIns), {native});
}

#if ADASUM_HAS_GATHER_INTO_TENSOR
WorkPtr HostCollectives::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                            const c10d::GatherOptions& options) {
  StandIns standIns(movesDeviceMemory_);
  TensorLists to;
  if (rank_ == options.rootRank) {
    to.push_back(movable(splitByRank(standIns.of(output, kWrite), input, "gather")));
  }
  Tensors from{movable(standIns.of(input, kRead))};
  const WorkPtr native = native_->gather(to, from, options);
  return follow({OpType::GATHER, "gather"}, std::move(standIns), {native});
}
#endif

WorkPtr HostCollectives::scatter(Tensors& outputs, TensorLists& inputs,
                                 const c10d::ScatterOptions& options) {
  StandIns standIns(movesDeviceMemory_);
  Tensors to = movable(standIns.of(outputs, kWrite));
  TensorLists from = movable(standIns.of(inputs, kRead));
  const WorkPtr native = native_->scatter(to, from, options);
  return follow({OpType::SCATTER, "scatter"}, std::move(standIns), {native});
}

// Gloo's reduce-scatter is an allreduce too, but it writes its output only inside wait().
WorkPtr HostCollectives::reduceParts(const at::Tensor& output, const Tensors& parts,
                                     const c10d::ReduceScatterOptions& options,
                                     StandIns& standIns) {
  Tensors whole{concatenate(parts)};
  const at::Tensor own = whole[0].split_with_sizes(lengthsOf(parts))[rank_];
  const at::Tensor to = standIns.of(output, kWrite);
  standIns.then([to, own] { to.copy_(own.view(to.sizes())); });
  c10d::AllreduceOptions plain{.reduceOp = options.reduceOp, .timeout = options.timeout};
  if (takeAverage(plain.reduceOp)) {
    divideAfterwards(standIns, {to}, size_);
  }
  return native_->allreduce(whole, plain);
}

WorkPtr HostCollectives::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                        const c10d::ReduceScatterOptions& options) {
  TORCH_CHECK_VALUE(outputs.size() == 1 && inputs.size() == 1 && std::ssize(inputs[0]) == size_,
                    "adasum: reduce_scatter takes one output and a list of ", size_, " inputs");
  const at::Tensor& own = inputs[0][rank_];
  TORCH_CHECK_VALUE(outputs[0].numel() == own.numel() && outputs[0].dtype() == own.dtype(),
                    "adasum: reduce_scatter's output must have the size and dtype of input ",
                    rank_);
  StandIns standIns;
  const WorkPtr native = reduceParts(outputs[0], standIns.of(inputs[0], kRead), options, standIns);
  return follow({OpType::REDUCE_SCATTER, "reduce_scatter"}, std::move(standIns), {native});
}

WorkPtr HostCollectives::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                              const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

WorkPtr HostCollectives::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "adasum: each input needs one output");
  StandIns standIns;
  TensorLists parts;
  for (size_t i = 0; i < inputs.size(); ++i) {
    parts.push_back(splitByRank(standIns.of(inputs[i], kRead), outputs[i], "reduce_scatter"));
  }
  std::vector<WorkPtr> natives;
  for (size_t i = 0; i < inputs.size(); ++i) {
    natives.push_back(reduceParts(outputs[i], parts[i], options, standIns));
  }
  return follow({OpType::_REDUCE_SCATTER_BASE, "reduce_scatter"}, std::move(standIns), natives);
}

WorkPtr HostCollectives::alltoall_base(at::Tensor& output, at::Tensor& input,
                                       std::vector<int64_t>& outputSplits,
                                       std::vector<int64_t>& inputSplits,
                                       const c10d::AllToAllOptions& options) {
  StandIns standIns(movesDeviceMemory_);
  at::Tensor to = movable(standIns.of(output, kWrite));
  at::Tensor from = movable(standIns.of(input, kRead));
  const WorkPtr native = native_->alltoall_base(to, from, outputSplits, inputSplits, options);
  return follow({OpType::ALLTOALL_BASE, "all_to_all"}, std::move(standIns), {native});
}

// Gloo's own list form, in the versions that have one, takes only tensors of one size.
WorkPtr HostCollectives::alltoall(Tensors& outputs, Tensors& inputs,
                                  const c10d::AllToAllOptions& options) {
  TORCH_CHECK_VALUE(std::ssize(outputs) == size_ && std::ssize(inputs) == size_,
                    "adasum: all_to_all takes lists of ", size_, " tensors, one for each rank");
  for (const at::Tensor& output : outputs) {
    TORCH_CHECK_TYPE(output.dtype() == inputs[0].dtype(), "adasum: all_to_all mixes the dtypes ",
                     inputs[0].dtype(), " and ", output.dtype());
  }
  StandIns standIns;
  const Tensors parts = movable(standIns.of(inputs, kRead));
  const Tensors targets = movable(standIns.of(outputs, kWrite));
  std::vector<int64_t> inputSplits = lengthsOf(parts);
  std::vector<int64_t> outputSplits = lengthsOf(targets);
  at::Tensor from = concatenate(parts);
  at::Tensor to = at::empty({c10::sum_integers(outputSplits)}, from.options());
  standIns.then([targets, arrived = to.split_with_sizes(outputSplits)] {
    for (size_t i = 0; i < targets.size(); ++i) {
      targets[i].copy_(arrived[i].view(targets[i].sizes()));
    }
  });
  const WorkPtr native = native_->alltoall_base(to, from, outputSplits, inputSplits, options);
  return follow({OpType::ALLTOALL, "all_to_all"}, std::move(standIns), {native});
}

WorkPtr HostCollectives::send(Tensors& tensors, int peer, int tag) {
  StandIns standIns(movesDeviceMemory_);
  Tensors data = standIns.of(tensors, kRead);
  return followMessage({OpType::SEND, "send", at::kCPU, peer}, std::move(standIns),
                       [&] { return native_->send(data, peer, tag); });
}

// A message may be shorter than the tensor, whose rest must then stay as it is.
WorkPtr HostCollectives::recv(Tensors& tensors, int peer, int tag) {
  StandIns standIns(movesDeviceMemory_);
  Tensors data = standIns.of(tensors, kUpdate);
  return followMessage({OpType::RECV, "recv", at::kCPU, peer}, std::move(standIns),
                       [&] { return native_->recv(data, peer, tag); });
}

WorkPtr HostCollectives::recvAnysource(Tensors& tensors, int tag) {
  StandIns standIns(movesDeviceMemory_);
  Tensors data = standIns.of(tensors, kUpdate);
  return followMessage({OpType::RECVANYSOURCE, "recv"}, std::move(standIns),
                       [&] { return native_->recvAnysource(data, tag); });
}

}  // namespace adasum
