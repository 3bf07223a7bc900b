// The standard calls that only move data.
#include "backend/ops/host_calls.h"
#include "collectives/standard/moves.h"

namespace adasum {
namespace {

using c10d::OpType;

void runAllToAll(Rounds& rounds, const HostCall& call) {
  allToAll(rounds, call.inputs, call.outputs);
}

const Tensors& onlyList(const TensorLists& lists, int ranks, const char* name) {
  TORCH_CHECK_VALUE(lists.size() == 1, "adasum: on its root, ", name, " takes one list of tensors");
  checkOneForEachRank(lists[0], ranks, name);
  return lists[0];
}

// The elements of `whole` for each rank.
c10::SmallVector<int64_t, 8> countsOf(const at::Tensor& whole, const std::vector<int64_t>& rows,
                                      int ranks) {
  c10d::checkSplitSizes(rows, whole, ranks);
  c10::SmallVector<int64_t, 8> counts(ranks, whole.numel() / ranks);
  for (size_t rank = 0; rank < rows.size(); ++rank) {
    TORCH_CHECK_VALUE(rows[rank] >= 0, "adasum: all_to_all got the split size ", rows[rank]);
    counts[rank] = rows[rank] == 0 ? 0 : rows[rank] * (whole.numel() / whole.size(0));
  }
  return counts;
}

void checkOwnRoute(int64_t sent, int64_t received) {
  TORCH_CHECK_VALUE(sent == received, "adasum: in all_to_all this rank sends itself ", sent,
                    " elements, but expects ", received);
}

}  // namespace

WorkPtr HostCalls::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  checkOneTensor(tensors, "broadcast");
  HostCall::Ptr call = beginMove(OpType::BROADCAST, "broadcast");
  const at::Tensor& tensor = tensors[0];
  const auto root = static_cast<int>(options.rootRank);
  call->requireRoot(root);
  call->requireType(tensor.scalar_type());
  call->requireElements(tensor.numel());
  call->outputs.push_back(rank_ == root ? call->read(tensor) : call->write(tensor));
  const auto run = [root](Rounds& rounds, const HostCall& self) {
    adasum::broadcast(rounds, self.outputs[0], root);
  };
  return HostCall::submit(engine_, std::move(call), options, run, &tensors);
}

void HostCalls::addGathered(HostCall& call, const at::Tensor& input, const Tensors& parts) const {
  checkOneForEachRank(parts, size_, call.name());
  call.requireType(input.scalar_type());
  for (int peer = 0; peer < size_; ++peer) {
    checkSameType(input, parts[peer], call.name());
    call.requireElements(parts[peer].numel(), peer);
    call.outputs.push_back(call.write(parts[peer]));
  }
  checkHolds(parts[rank_], 1, input, call.name());
}

WorkPtr HostCalls::submitAllGather(HostCall::Ptr call, const Tensors& inputs,
                                   const c10d::AllgatherOptions& options) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    call->inputs.push_back(call->read(inputs[i], call->outputs[i * size_ + rank_].data()));
  }
  const auto run = [](Rounds& rounds, const HostCall& self) {
    allGather(rounds, self.inputs, self.outputs);
  };
  return HostCall::submit(engine_, std::move(call), options, run);
}

WorkPtr HostCalls::allgather(TensorLists& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options) {
  checkOneTensor(inputs, "all_gather");
  TORCH_CHECK_VALUE(outputs.size() == 1, "adasum: all_gather takes one list of outputs");
  HostCall::Ptr call = beginMove(OpType::ALLGATHER, "all_gather");
  call->requireTensors(inputs.size());
  addGathered(*call, inputs[0], outputs[0]);
  return submitAllGather(std::move(call), inputs, options);
}

WorkPtr HostCalls::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                       const c10d::AllgatherOptions& options) {
  const auto fits = [&](const Tensors& list) { return list.size() == inputs.size(); };
  TORCH_CHECK_VALUE(
      std::ssize(outputs) == size_ && std::ranges::all_of(outputs, fits),
      "adasum: all_gather_coalesced takes a list for each rank, as long as the input's");
  HostCall::Ptr call = beginMove(OpType::ALLGATHER, "all_gather");
  call->requireTensors(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    Tensors parts(size_);
    std::ranges::transform(outputs, parts.begin(), [i](const Tensors& list) { return list[i]; });
    addGathered(*call, inputs[i], parts);
  }
  return submitAllGather(std::move(call), inputs, options);
}

WorkPtr HostCalls::_allgather_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::AllgatherOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr HostCalls::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                   const c10d::AllgatherOptions& options) {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "adasum: each input needs one output");
  HostCall::Ptr call = beginMove(OpType::ALLGATHER, "all_gather");
  call->requireTensors(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    checkHolds(outputs[i], size_, inputs[i], "all_gather");
    call->requireType(inputs[i].scalar_type());
    for (int peer = 0; peer < size_; ++peer) {
      call->requireElements(inputs[i].numel(), peer);
    }
    appendParts(call->outputs, call->write(outputs[i]), size_);
  }
  return submitAllGather(std::move(call), inputs, options);
}

// The root has added its outputs.
WorkPtr HostCalls::submitGather(HostCall::Ptr call, const at::Tensor& input,
                                const c10d::GatherOptions& options) {
  call->requireRoot(options.rootRank);
  call->requireType(input.scalar_type());
  call->requireElements(input.numel());
  call->outputs.resize(size_);
  call->inputs.resize(size_);
  call->inputs[options.rootRank] = call->read(input, call->outputs[rank_].data());
  return HostCall::submit(engine_, std::move(call), options, runAllToAll);
}

WorkPtr HostCalls::gather(TensorLists& outputs, Tensors& inputs,
                          const c10d::GatherOptions& options) {
  checkOneTensor(inputs, "gather");
  HostCall::Ptr call = beginMove(OpType::GATHER, "gather");
  if (rank_ == options.rootRank) {
    for (const at::Tensor& part : onlyList(outputs, size_, "gather")) {
      checkSameType(inputs[0], part, "gather");
      checkHolds(part, 1, inputs[0], "gather");
      call->outputs.push_back(call->write(part));
    }
  }
  return submitGather(std::move(call), inputs[0], options);
}

#if ADASUM_HAS_GATHER_INTO_TENSOR
WorkPtr HostCalls::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                      const c10d::GatherOptions& options) {
  HostCall::Ptr call = beginMove(OpType::GATHER, "gather");
  if (rank_ == options.rootRank) {
    checkHolds(output, size_, input, "gather");
    appendParts(call->outputs, call->write(output), size_);
  }
  return submitGather(std::move(call), input, options);
}
#endif

WorkPtr HostCalls::scatter(Tensors& outputs, TensorLists& inputs,
                           const c10d::ScatterOptions& options) {
  checkOneTensor(outputs, "scatter");
  HostCall::Ptr call = beginMove(OpType::SCATTER, "scatter");
  call->requireRoot(options.rootRank);
  call->requireType(outputs[0].scalar_type());
  call->requireElements(outputs[0].numel());
  call->outputs.resize(size_);
  const Bytes own = call->outputs[options.rootRank] = call->write(outputs[0]);
  if (rank_ == options.rootRank) {
    for (const at::Tensor& part : onlyList(inputs, size_, "scatter")) {
      checkSameType(outputs[0], part, "scatter");
      checkHolds(part, 1, outputs[0], "scatter");
      call->inputs.push_back(
          call->read(part, std::ssize(call->inputs) == rank_ ? own.data() : nullptr));
    }
  }
  call->inputs.resize(size_);
  return HostCall::submit(engine_, std::move(call), options, runAllToAll);
}

WorkPtr HostCalls::alltoall_base(at::Tensor& output, at::Tensor& input,
                                 std::vector<int64_t>& outputSplits,
                                 std::vector<int64_t>& inputSplits,
                                 const c10d::AllToAllOptions& options) {
  checkSameType(input, output, "all_to_all");
  const auto received = countsOf(output, outputSplits, size_);
  const auto sent = countsOf(input, inputSplits, size_);
  checkOwnRoute(sent[rank_], received[rank_]);
  HostCall::Ptr call = beginMove(OpType::ALLTOALL, "all_to_all");
  call->requireType(input.scalar_type());
  Bytes to = call->write(output);
  Bytes from = call->read(input);
  const auto cut = [&](Bytes& rest, int64_t count) {
    const size_t bytes = count * input.itemsize();
    return std::exchange(rest, rest.subspan(bytes)).first(bytes);
  };
  for (int peer = 0; peer < size_; ++peer) {
    call->outputs.push_back(cut(to, received[peer]));
    call->inputs.push_back(cut(from, sent[peer]));
    if (peer != rank_) {
      call->requireRoute(rank_, peer, sent[peer], /*sends=*/true);
      call->requireRoute(peer, rank_, received[peer], /*sends=*/false);
    }
  }
  return HostCall::submit(engine_, std::move(call), options, runAllToAll);
}

WorkPtr HostCalls::alltoall(Tensors& outputs, Tensors& inputs,
                            const c10d::AllToAllOptions& options) {
  checkOneForEachRank(outputs, size_, "all_to_all");
  checkOneForEachRank(inputs, size_, "all_to_all");
  checkOwnRoute(inputs[rank_].numel(), outputs[rank_].numel());
  HostCall::Ptr call = beginMove(OpType::ALLTOALL, "all_to_all");
  call->requireType(inputs[0].scalar_type());
  for (const at::Tensor& output : outputs) {
    checkSameType(inputs[0], output, "all_to_all");
    call->outputs.push_back(call->write(output));
  }
  for (int peer = 0; peer < size_; ++peer) {
    checkSameType(inputs[0], inputs[peer], "all_to_all");
    call->inputs.push_back(call->read(inputs[peer]));
    if (peer != rank_) {
      call->requireRoute(rank_, peer, inputs[peer].numel(), /*sends=*/true);
      call->requireRoute(peer, rank_, outputs[peer].numel(), /*sends=*/false);
    }
  }
  return HostCall::submit(engine_, std::move(call), options, runAllToAll);
}

WorkPtr HostCalls::send(Tensors& tensors, int peer, int tag) {
  return messages_.post({OpType::SEND, "send", at::kCPU, peer}, tensors, tag);
}

WorkPtr HostCalls::recv(Tensors& tensors, int peer, int tag) {
  return messages_.post({OpType::RECV, "recv", at::kCPU, peer}, tensors, tag);
}

WorkPtr HostCalls::recvAnysource(Tensors& tensors, int tag) {
  return messages_.post({OpType::RECVANYSOURCE, "recv"}, tensors, tag);
}

}  // namespace adasum
