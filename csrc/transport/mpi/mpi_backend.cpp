#include "transport/mpi/mpi_backend.h"

namespace adasum {
namespace {

using WorkPtr = MpiBackend::WorkPtr;

// MPI counts in ints, so long broadcasts and reductions go in parts of this many items.
constexpr int64_t kPart = 1 << 27;

const at::Tensor& only(const std::vector<at::Tensor>& tensors) {
  TORCH_CHECK_VALUE(tensors.size() == 1, "adasum: this call takes one tensor for each rank");
  return tensors[0];
}

Message messageOf(MpiWork& work, int64_t peer, const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(tensor.layout() == at::kStrided, "adasum: this call takes only dense tensors");
  work.tensors.push_back(tensor);
  return {static_cast<int>(peer), static_cast<std::byte*>(tensor.data_ptr()),
          static_cast<int64_t>(tensor.nbytes())};
}

MPI_Datatype typeOf(at::ScalarType type) {
  switch (type) {
    case at::kFloat:
      return MPI_FLOAT;
    case at::kDouble:
      return MPI_DOUBLE;
    case at::kLong:
      return MPI_INT64_T;
    case at::kInt:
      return MPI_INT32_T;
    default:
      TORCH_CHECK_TYPE(false, "adasum: MPI cannot reduce ", type);
  }
}

MPI_Op opOf(const c10d::ReduceOp& op, at::ScalarType type) {
  const bool bitwise = op.op_ >= c10d::ReduceOp::BAND && op.op_ <= c10d::ReduceOp::BXOR;
  TORCH_CHECK(!bitwise || !at::isFloatingType(type),
              "adasum: BAND, BOR and BXOR take only integer and bool tensors");
  switch (op.op_) {
    case c10d::ReduceOp::SUM:
      return MPI_SUM;
    case c10d::ReduceOp::PRODUCT:
      return MPI_PROD;
    case c10d::ReduceOp::MIN:
      return MPI_MIN;
    case c10d::ReduceOp::MAX:
      return MPI_MAX;
    case c10d::ReduceOp::BAND:
      return MPI_BAND;
    case c10d::ReduceOp::BOR:
      return MPI_BOR;
    case c10d::ReduceOp::BXOR:
      return MPI_BXOR;
    default:
      TORCH_CHECK_VALUE(false, "adasum: MPI has no such reduction");
  }
}

}  // namespace

MpiBackend::MpiBackend(std::shared_ptr<Communicator> communicator,
                       std::chrono::milliseconds timeout)
    : c10d::Backend(communicator->rank(), communicator->size()),
      communicator_(std::move(communicator)),
      timeout_(timeout),
      poller_(communicator_) {}

c10::intrusive_ptr<MpiWork> MpiBackend::begin(std::chrono::milliseconds timeout) const {
  auto work = c10::make_intrusive<MpiWork>();
  work->timeout = timeout == c10d::kUnsetTimeout ? timeout_.load() : timeout;
  return work;
}

void MpiBackend::checkRank(int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "adasum: there is no rank ", rank, " in a group of ",
                    size_);
}

WorkPtr MpiBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  checkRank(options.rootRank);
  auto work = begin(options.timeout);
  const Message whole = messageOf(*work, options.rootRank, only(tensors));
  for (int64_t at = 0; at < whole.bytes; at += kPart) {
    checkMpi(MPI_Ibcast(whole.data + at, static_cast<int>(std::min(kPart, whole.bytes - at)),
                        MPI_BYTE, whole.peer, (*communicator_)[Communicator::kCollectives],
                        work->requests.add()));
  }
  return poller_.follow(std::move(work));
}

WorkPtr MpiBackend::reduceOnto(std::optional<int64_t> root, const at::Tensor& tensor,
                               const c10d::ReduceOp& op, std::chrono::milliseconds timeout) {
  // MPI has no half types and no sparse tensors, and some of its builds saturate small integers.
  const at::NoGradGuard noGrad;
  at::Tensor values = tensor.is_sparse() ? tensor.to_dense() : tensor;
  if (values.element_size() < 4) {
    values = values.to(values.is_floating_point() ? at::kFloat : at::kInt);
  }
  MPI_Datatype type = typeOf(values.scalar_type());
  MPI_Op reduction = opOf(op, values.scalar_type());
  const bool mine = root.value_or(rank_) == rank_;

  auto work = begin(timeout);
  const Message whole = messageOf(*work, root.value_or(0), values);
  MPI_Comm channel = (*communicator_)[Communicator::kCollectives];
  for (int64_t at = 0; at < values.numel(); at += kPart) {
    void* part = whole.data + at * values.element_size();
    const auto count = static_cast<int>(std::min(kPart, values.numel() - at));
    checkMpi(root ? MPI_Ireduce(mine ? MPI_IN_PLACE : part, mine ? part : nullptr, count, type,
                                reduction, whole.peer, channel, work->requests.add())
                  : MPI_Iallreduce(MPI_IN_PLACE, part, count, type, reduction, channel,
                                   work->requests.add()));
  }
  if (mine && !values.is_same(tensor)) {
    work->afterwards = [tensor, values] {
      tensor.copy_(tensor.is_sparse() ? values.to_sparse(tensor.sparse_dim()) : values);
    };
  }
  return poller_.follow(std::move(work));
}

WorkPtr MpiBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return reduceOnto(std::nullopt, only(tensors), options.reduceOp, options.timeout);
}

WorkPtr MpiBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  checkRank(options.rootRank);
  return reduceOnto(options.rootRank, only(tensors), options.reduceOp, options.timeout);
}

// Messages between two ranks never overtake each other, so those of successive calls cannot mix.
WorkPtr MpiBackend::move(const Routes& sends, const Routes& receives,
                         std::chrono::milliseconds timeout) {
  auto work = begin(timeout);
  std::vector<Message> messages;
  for (const Routes* routes : {&receives, &sends}) {
    for (const auto& [peer, tensor] : *routes) {
      checkRank(peer);
      messages.push_back(messageOf(*work, peer, tensor));
    }
  }
  for (size_t i = 0; i < messages.size(); ++i) {
    i < receives.size()
        ? communicator_->receive(work->requests, Communicator::kCollectives, messages[i])
        : communicator_->send(work->requests, Communicator::kCollectives, messages[i]);
  }
  return poller_.follow(std::move(work));
}

MpiBackend::Routes MpiBackend::oneForEachRank(const TensorLists& lists,
                                              const at::Tensor& like) const {
  TORCH_CHECK_VALUE(lists.size() == 1 && std::ssize(lists[0]) == size_,
                    "adasum: this call takes a list of ", size_, " tensors, one for each rank");
  Routes routes;
  for (const at::Tensor& tensor : lists[0]) {
    TORCH_CHECK_VALUE(tensor.numel() == like.numel() && tensor.dtype() == like.dtype(),
                      "adasum: tensor ", routes.size(),
                      " of the list does not have the size and dtype of this rank's own");
    routes.emplace_back(routes.size(), tensor);
  }
  return routes;
}

WorkPtr MpiBackend::allgather(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) {
  return move(oneForEachRank({Tensors(size_, only(inputs))}, inputs[0]),
              oneForEachRank(outputs, inputs[0]), options.timeout);
}

WorkPtr MpiBackend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                        const c10d::AllgatherOptions& options) {
  TORCH_CHECK_VALUE(std::ssize(outputs) == size_,
                    "adasum: this call takes an output list for each rank");
  Routes sends;
  Routes receives;
  for (int peer = 0; peer < size_; ++peer) {
    TORCH_CHECK_VALUE(
        std::ranges::equal(outputs[peer], inputs, {}, &at::Tensor::nbytes, &at::Tensor::nbytes),
        "adasum: output list ", peer, " does not match the inputs");
    for (size_t i = 0; i < inputs.size(); ++i) {
      sends.emplace_back(peer, inputs[i]);
      receives.emplace_back(peer, outputs[peer][i]);
    }
  }
  return move(sends, receives, options.timeout);
}

WorkPtr MpiBackend::gather(TensorLists& outputs, Tensors& inputs,
                           const c10d::GatherOptions& options) {
  const at::Tensor& own = only(inputs);
  return move({{options.rootRank, own}},
              rank_ == options.rootRank ? oneForEachRank(outputs, own) : Routes(), options.timeout);
}

WorkPtr MpiBackend::scatter(Tensors& outputs, TensorLists& inputs,
                            const c10d::ScatterOptions& options) {
  const at::Tensor& own = only(outputs);
  return move(rank_ == options.rootRank ? oneForEachRank(inputs, own) : Routes(),
              {{options.rootRank, own}}, options.timeout);
}

WorkPtr MpiBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                  std::vector<int64_t>& outputSplits,
                                  std::vector<int64_t>& inputSplits,
                                  const c10d::AllToAllOptions& options) {
  const auto split = [&](const at::Tensor& whole, std::vector<int64_t> rows) {
    c10d::checkSplitSizes(rows, whole, size_);
    rows.resize(size_, whole.size(0) / size_);
    Routes routes;
    for (const at::Tensor& part : whole.detach().split_with_sizes(rows)) {
      routes.emplace_back(routes.size(), part);
    }
    return routes;
  };
  return move(split(input, inputSplits), split(output, outputSplits), options.timeout);
}

WorkPtr MpiBackend::send(Tensors& tensors, int peer, int tag) {
  checkRank(peer);
  TORCH_CHECK_VALUE(tag >= 0, "adasum: a tag must not be negative");
  auto work = c10::make_intrusive<MpiWork>();
  communicator_->send(work->requests, Communicator::kUser, messageOf(*work, peer, only(tensors)),
                      tag);
  return poller_.follow(std::move(work));
}

WorkPtr MpiBackend::recv(Tensors& tensors, int peer, int tag) {
  checkRank(std::max(peer, 0));
  TORCH_CHECK_VALUE(tag >= 0, "adasum: a tag must not be negative");
  auto work = c10::make_intrusive<MpiWork>();
  communicator_->receive(work->requests, Communicator::kUser, messageOf(*work, peer, only(tensors)),
                         tag);
  return poller_.follow(std::move(work));
}

WorkPtr MpiBackend::recvAnysource(Tensors& tensors, int tag) {
  return recv(tensors, -1, tag);
}

// The plain barrier that follows it names the missing ranks.
void MpiBackend::monitoredBarrier(const c10d::BarrierOptions& /*options*/, bool /*waitAllRanks*/) {}

}  // namespace adasum
