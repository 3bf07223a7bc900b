// How each standard call maps onto Gloo's.
#include "backend/standard/host_calls.h"

namespace adasum {
namespace {

using c10d::OpType;
using enum Staging::Use;

// Turns AVG, which Gloo lacks, into SUM, and says whether it did.
bool takeAverage(c10d::ReduceOp& op) {
  const bool average = op.op_ == c10d::ReduceOp::AVG;
  if (average) {
    op = c10d::ReduceOp::SUM;
  }
  return average;
}

void divideAfterwards(Staging& staging, const Tensors& tensors, int ranks) {
  staging.then([tensors, ranks] {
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

HostCalls::HostCalls(LibraryCalls& calls, BackendPtr library, bool movesDeviceMemory)
    : c10d::Backend(library->getRank(), library->getSize()),
      calls_(calls),
      library_(std::move(library)),
      movesDeviceMemory_(movesDeviceMemory) {}

WorkPtr HostCalls::submit(const Call& call, Staging staging, const std::function<WorkPtr()>& post) {
  return calls_.collective(call, std::move(staging), [&] { return std::vector{post()}; });
}

WorkPtr HostCalls::submitAllReduces(const Call& call, Staging staging, TensorLists parts,
                                    c10d::AllreduceOptions options) {
  if (takeAverage(options.reduceOp)) {
    divideAfterwards(staging, staging.stagedOutputs(), size_);
  }
  return calls_.collective(call, std::move(staging), [&] {
    std::vector<WorkPtr> works;
    for (Tensors& part : parts) {
      works.push_back(library_->allreduce(part, options));
    }
    return works;
  });
}

Tensors HostCalls::splitByRank(const at::Tensor& whole, const at::Tensor& part,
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

WorkPtr HostCalls::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  Staging staging;
  Tensors data = movable(staging.of(tensors, kUpdate));
  return submit({OpType::BROADCAST, "broadcast"}, std::move(staging),
                [&] { return library_->broadcast(data, options); });
}

WorkPtr HostCalls::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  Staging staging;
  TensorLists parts{staging.of(tensors, kUpdate)};
  return submitAllReduces({OpType::ALLREDUCE, "all_reduce"}, std::move(staging), std::move(parts),
                          options);
}

WorkPtr HostCalls::allreduce_coalesced(Tensors& tensors,
                                       const c10d::AllreduceCoalescedOptions& options) {
  Staging staging;
  TensorLists parts;
  for (const at::Tensor& tensor : tensors) {
    parts.push_back({staging.of(tensor, kUpdate)});
  }
  return submitAllReduces({OpType::ALLREDUCE_COALESCED, "all_reduce"}, std::move(staging),
                          std::move(parts), options);
}

WorkPtr HostCalls::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  Staging staging;
  Tensors data = staging.of(tensors, kUpdate);
  c10d::ReduceOptions plain = options;
  if (takeAverage(plain.reduceOp) && rank_ == options.rootRank) {
    divideAfterwards(staging, data, size_);
  }
  return submit({OpType::REDUCE, "reduce"}, std::move(staging),
                [&] { return library_->reduce(data, plain); });
}

WorkPtr HostCalls::allgather(TensorLists& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options) {
  Staging staging(movesDeviceMemory_);
  TensorLists to = movable(staging.of(outputs, kWrite));
  Tensors from = movable(staging.of(inputs, kRead));
  return submit({OpType::ALLGATHER, "all_gather"}, std::move(staging),
                [&] { return library_->allgather(to, from, options); });
}

WorkPtr HostCalls::_allgather_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::AllgatherOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr HostCalls::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                       const c10d::AllgatherOptions& options) {
  Staging staging;
  TensorLists to = movable(staging.of(outputs, kWrite));
  Tensors from = movable(staging.of(inputs, kRead));
  return submit({OpType::ALLGATHER_COALESCED, "all_gather"}, std::move(staging),
                [&] { return library_->allgather_coalesced(to, from, options); });
}

WorkPtr HostCalls::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                   const c10d::AllgatherOptions& options) {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "adasum: each input needs one output");
  Staging staging(movesDeviceMemory_);
  const Tensors from = movable(staging.of(inputs, kRead));
  TensorLists to;
  for (size_t i = 0; i < from.size(); ++i) {
    to.push_back(movable(splitByRank(staging.of(outputs[i], kWrite), inputs[i], "all_gather")));
  }
  return calls_.collective({OpType::_ALLGATHER_BASE, "all_gather"}, std::move(staging), [&] {
    std::vector<WorkPtr> works;
    for (size_t i = 0; i < from.size(); ++i) {
      TensorLists parts{to[i]};
      Tensors own{from[i]};
      works.push_back(library_->allgather(parts, own, options));
    }
    return works;
  });
}

WorkPtr HostCalls::gather(TensorLists& outputs, Tensors& inputs,
                          const c10d::GatherOptions& options) {
  Staging staging(movesDeviceMemory_);
  TensorLists to = movable(staging.of(outputs, kWrite));
  Tensors from = movable(staging.of(inputs, kRead));
  return submit({OpType::GATHER, "gather"}, std::move(staging),
                [&] { return library_->gather(to, from, options); });
}

#if ADASUM_HAS_GATHER_INTO_TENSOR
WorkPtr HostCalls::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                      const c10d::GatherOptions& options) {
  Staging staging(movesDeviceMemory_);
  TensorLists to;
  if (rank_ == options.rootRank) {
    to.push_back(movable(splitByRank(staging.of(output, kWrite), input, "gather")));
  }
  Tensors from{movable(staging.of(input, kRead))};
  return submit({OpType::GATHER, "gather"}, std::move(staging),
                [&] { return library_->gather(to, from, options); });
}
#endif

WorkPtr HostCalls::scatter(Tensors& outputs, TensorLists& inputs,
                           const c10d::ScatterOptions& options) {
  Staging staging(movesDeviceMemory_);
  Tensors to = movable(staging.of(outputs, kWrite));
  TensorLists from = movable(staging.of(inputs, kRead));
  return submit({OpType::SCATTER, "scatter"}, std::move(staging),
                [&] { return library_->scatter(to, from, options); });
}

// Gloo's reduce-scatter is an allreduce too, but it writes its output only inside wait().
WorkPtr HostCalls::submitReduceScatters(const Call& call, Staging staging, const Tensors& outputs,
                                        const TensorLists& inputs,
                                        const c10d::ReduceScatterOptions& options) {
  TensorLists wholes;
  for (size_t i = 0; i < outputs.size(); ++i) {
    wholes.push_back({concatenate(inputs[i])});
    const at::Tensor own = wholes[i][0].split_with_sizes(lengthsOf(inputs[i]))[rank_];
    const at::Tensor to = staging.of(outputs[i], kWrite);
    staging.then([to, own] { to.copy_(own.view(to.sizes())); });
  }
  return submitAllReduces(call, std::move(staging), std::move(wholes),
                          {.reduceOp = options.reduceOp, .timeout = options.timeout});
}

WorkPtr HostCalls::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                  const c10d::ReduceScatterOptions& options) {
  TORCH_CHECK_VALUE(outputs.size() == 1 && inputs.size() == 1 && std::ssize(inputs[0]) == size_,
                    "adasum: reduce_scatter takes one output and a list of ", size_, " inputs");
  const at::Tensor& own = inputs[0][rank_];
  TORCH_CHECK_VALUE(outputs[0].numel() == own.numel() && outputs[0].dtype() == own.dtype(),
                    "adasum: reduce_scatter's output must have the size and dtype of input ",
                    rank_);
  Staging staging;
  const TensorLists parts = staging.of(inputs, kRead);
  return submitReduceScatters({OpType::REDUCE_SCATTER, "reduce_scatter"}, std::move(staging),
                              outputs, parts, options);
}

WorkPtr HostCalls::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                        const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

WorkPtr HostCalls::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                   const c10d::ReduceScatterOptions& options) {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "adasum: each input needs one output");
  Staging staging;
  TensorLists parts;
  for (size_t i = 0; i < inputs.size(); ++i) {
    parts.push_back(splitByRank(staging.of(inputs[i], kRead), outputs[i], "reduce_scatter"));
  }
  return submitReduceScatters({OpType::_REDUCE_SCATTER_BASE, "reduce_scatter"}, std::move(staging),
                              outputs, parts, options);
}

WorkPtr HostCalls::alltoall_base(at::Tensor& output, at::Tensor& input,
                                 std::vector<int64_t>& outputSplits,
                                 std::vector<int64_t>& inputSplits,
                                 const c10d::AllToAllOptions& options) {
  Staging staging(movesDeviceMemory_);
  at::Tensor to = movable(staging.of(output, kWrite));
  at::Tensor from = movable(staging.of(input, kRead));
  return submit({OpType::ALLTOALL_BASE, "all_to_all"}, std::move(staging), [&] {
    return library_->alltoall_base(to, from, outputSplits, inputSplits, options);
  });
}

// Gloo's own list form, in the versions that have one, takes only tensors of one size.
WorkPtr HostCalls::alltoall(Tensors& outputs, Tensors& inputs,
                            const c10d::AllToAllOptions& options) {
  TORCH_CHECK_VALUE(std::ssize(outputs) == size_ && std::ssize(inputs) == size_,
                    "adasum: all_to_all takes lists of ", size_, " tensors, one for each rank");
  for (const at::Tensor& output : outputs) {
    TORCH_CHECK_TYPE(output.dtype() == inputs[0].dtype(), "adasum: all_to_all mixes the dtypes ",
                     inputs[0].dtype(), " and ", output.dtype());
  }
  Staging staging;
  const Tensors parts = movable(staging.of(inputs, kRead));
  const Tensors targets = movable(staging.of(outputs, kWrite));
  std::vector<int64_t> inputSplits = lengthsOf(parts);
  std::vector<int64_t> outputSplits = lengthsOf(targets);
  at::Tensor from = concatenate(parts);
  at::Tensor to = at::empty({c10::sum_integers(outputSplits)}, from.options());
  staging.then([targets, arrived = to.split_with_sizes(outputSplits)] {
    for (size_t i = 0; i < targets.size(); ++i) {
      targets[i].copy_(arrived[i].view(targets[i].sizes()));
    }
  });
  return submit({OpType::ALLTOALL, "all_to_all"}, std::move(staging), [&] {
    return library_->alltoall_base(to, from, outputSplits, inputSplits, options);
  });
}

WorkPtr HostCalls::send(Tensors& tensors, int peer, int tag) {
  Staging staging(movesDeviceMemory_);
  Tensors data = staging.of(tensors, kRead);
  return calls_.message({OpType::SEND, "send", at::kCPU, peer}, std::move(staging),
                        [&] { return library_->send(data, peer, tag); });
}

// A message may be shorter than the tensor, whose rest must then stay as it is.
WorkPtr HostCalls::recv(Tensors& tensors, int peer, int tag) {
  Staging staging(movesDeviceMemory_);
  Tensors data = staging.of(tensors, kUpdate);
  return calls_.message({OpType::RECV, "recv", at::kCPU, peer}, std::move(staging),
                        [&] { return library_->recv(data, peer, tag); });
}

WorkPtr HostCalls::recvAnysource(Tensors& tensors, int tag) {
  Staging staging(movesDeviceMemory_);
  Tensors data = staging.of(tensors, kUpdate);
  return calls_.message({OpType::RECVANYSOURCE, "recv"}, std::move(staging),
                        [&] { return library_->recvAnysource(data, tag); });
}

}  // namespace adasum
