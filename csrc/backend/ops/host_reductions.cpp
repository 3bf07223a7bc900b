// The standard reductions, with every op and dtype.
#include "backend/ops/arithmetic.h"
#include "backend/ops/host_calls.h"
#include "backend/ops/sparse.h"
#include "backend/tensors/names.h"
#include "transport/tensors.h"

namespace adasum {
namespace {

using c10d::OpType;

// Begins the call's next tensor, and has it staged in a type that the kernels take.
Arithmetic beginTensor(HostCall& call, const at::Tensor& tensor, const c10d::ReduceOp& op,
                       size_t index = 0) {
  Arithmetic arithmetic = arithmeticOf(tensor, op, call.name(), index);
  call.requireType(tensor.scalar_type());
  call.stageAs(arithmetic.stagedAs.value_or(tensor.scalar_type()));
  if (arithmetic.factor.defined()) {
    call.staging().scaleInputs(arithmetic.factor);
  }
  return arithmetic;
}

void finish(const Arithmetic& arithmetic, Bytes result, int ranks) {
  if (arithmetic.divides && !result.empty()) {
    const auto options = at::TensorOptions().dtype(arithmetic.stagedAs);
    divide(tensorAt(result.data(), std::ssize(result) / 8, options), ranks);
  }
}

void allReduce(Rounds& rounds, const Arithmetic& arithmetic, Bytes bytes) {
  allReduce(rounds, payloadOf(arithmetic.fold.dtype, bytes), {arithmetic.fold.op});
  finish(arithmetic, bytes, rounds.size());
}

HostCall::Ptr beginReduction(OpType type, const char* name, const c10d::ReduceOp& op,
                             size_t tensors) {
  auto call = std::make_shared<HostCall>(type, name);
  call->requireOp(op.op_);
  call->requireTensors(tensors);
  return call;
}

}  // namespace

WorkPtr HostCalls::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  checkOneTensor(tensors, "all_reduce");
  HostCall::Ptr call = beginReduction(OpType::ALLREDUCE, "all_reduce", options.reduceOp, 1);
  if (tensors[0].is_sparse()) {
    const at::Tensor staged = addSparse(*call, tensors[0], options.reduceOp);
    const auto run = [staged, op = options.reduceOp.op_](Rounds& rounds, const HostCall&) {
      allReduceSparse(rounds, staged, op);
    };
    return HostCall::submit(engine_, std::move(call), options, run);
  }
  const Arithmetic arithmetic = beginTensor(*call, tensors[0], options.reduceOp);
  call->requireElements(tensors[0].numel());
  call->outputs.push_back(call->write(tensors[0], Staging::kUpdate));
  const auto run = [arithmetic](Rounds& rounds, const HostCall& self) {
    allReduce(rounds, arithmetic, self.outputs[0]);
  };
  return HostCall::submit(engine_, std::move(call), options, run);
}

// Of a list that has sparse tensors. Any other is a grouped call.
WorkPtr HostCalls::allreduce_coalesced(Tensors& tensors,
                                       const c10d::AllreduceCoalescedOptions& options) {
  HostCall::Ptr call =
      beginReduction(OpType::ALLREDUCE, "all_reduce", options.reduceOp, tensors.size());
  std::vector<Arithmetic> ways;  // of the dense tensors
  Tensors sparse;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_sparse()) {
      sparse.push_back(addSparse(*call, tensor, options.reduceOp));
      continue;
    }
    ways.push_back(beginTensor(*call, tensor, options.reduceOp, ways.size() + sparse.size()));
    call->requireElements(tensor.numel());
    call->outputs.push_back(call->write(tensor, Staging::kUpdate));
  }
  const auto run = [ways, sparse, op = options.reduceOp.op_](Rounds& rounds, const HostCall& self) {
    rounds.agree();
    for (size_t i = 0; i < ways.size(); ++i) {
      allReduce(rounds, ways[i], self.outputs[i]);
    }
    for (const at::Tensor& tensor : sparse) {
      allReduceSparse(rounds, tensor, op);
    }
  };
  return HostCall::submit(engine_, std::move(call), options, run);
}

WorkPtr HostCalls::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  checkOneTensor(tensors, "reduce");
  HostCall::Ptr call = beginReduction(OpType::REDUCE, "reduce", options.reduceOp, 1);
  const auto root = static_cast<int>(options.rootRank);
  call->requireRoot(root);
  const Arithmetic arithmetic = beginTensor(*call, tensors[0], options.reduceOp);
  call->requireElements(tensors[0].numel());
  call->outputs.push_back(rank_ == root ? call->write(tensors[0], Staging::kUpdate)
                                        : call->read(tensors[0]));
  const auto run = [arithmetic, root](Rounds& rounds, const HostCall& self) {
    adasum::reduce(rounds, arithmetic.fold, self.outputs[0], root);
    finish(arithmetic, rounds.rank() == root ? self.outputs[0] : Bytes(), rounds.size());
  };
  return HostCall::submit(engine_, std::move(call), options, run, &tensors);
}

namespace {

// The call has an output for each of the `ways`, and for each of these an input for each rank.
WorkPtr submitReduceScatters(Engine& engine, HostCall::Ptr call, std::vector<Arithmetic> ways,
                             const c10d::ReduceScatterOptions& options) {
  auto run = [ways = std::move(ways)](Rounds& rounds, const HostCall& self) {
    for (size_t i = 0; i < ways.size(); ++i) {
      const auto parts = std::span(self.inputs).subspan(i * rounds.size(), rounds.size());
      reduceScatter(rounds, ways[i].fold, parts, self.outputs[i]);
      finish(ways[i], self.outputs[i], rounds.size());
    }
  };
  return HostCall::submit(engine, std::move(call), options, std::move(run));
}

}  // namespace

WorkPtr HostCalls::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                  const c10d::ReduceScatterOptions& options) {
  TORCH_CHECK_VALUE(outputs.size() == 1 && inputs.size() == 1 && std::ssize(inputs[0]) == size_,
                    "adasum: reduce_scatter takes one output and a list of ", size_, " inputs");
  const at::Tensor& own = inputs[0][rank_];
  TORCH_CHECK_VALUE(outputs[0].numel() == own.numel() && outputs[0].dtype() == own.dtype(),
                    "adasum: reduce_scatter's output must have the size and dtype of input ",
                    rank_);
  HostCall::Ptr call =
      beginReduction(OpType::REDUCE_SCATTER, "reduce_scatter", options.reduceOp, 1);
  const Arithmetic arithmetic = beginTensor(*call, own, options.reduceOp);
  call->outputs.push_back(call->write(outputs[0]));
  for (int peer = 0; peer < size_; ++peer) {
    const at::Tensor& part = inputs[0][peer];
    TORCH_CHECK_TYPE(part.dtype() == own.dtype(), "adasum: a list mixes the dtypes ",
                     nameOf(own.scalar_type()), " and ", nameOf(part.scalar_type()));
    call->requireElements(part.numel(), peer);
    call->inputs.push_back(call->read(part, peer == rank_ ? call->outputs[0].data() : nullptr));
  }
  return submitReduceScatters(engine_, std::move(call), {arithmetic}, options);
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
  HostCall::Ptr call =
      beginReduction(OpType::REDUCE_SCATTER, "reduce_scatter", options.reduceOp, inputs.size());
  std::vector<Arithmetic> ways;
  for (size_t i = 0; i < inputs.size(); ++i) {
    checkHolds(inputs[i], size_, outputs[i], "reduce_scatter");
    ways.push_back(beginTensor(*call, inputs[i], options.reduceOp, i));
    for (int peer = 0; peer < size_; ++peer) {
      call->requireElements(outputs[i].numel(), peer);
    }
    const Bytes own = call->outputs.emplace_back(call->write(outputs[i]));
    appendParts(call->inputs, call->read(inputs[i], own.data() - rank_ * own.size()), size_);
  }
  return submitReduceScatters(engine_, std::move(call), std::move(ways), options);
}

}  // namespace adasum
