#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/mpi/poller.h"

namespace adasum {

// The calls that HostCalls builds on, over MPI. Tensors are contiguous.
class MpiBackend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  MpiBackend(std::shared_ptr<Communicator> communicator, std::chrono::milliseconds timeout);

  const std::string getBackendName() const override { return "mpi"; }
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override;
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& outputSplits,
                        std::vector<int64_t>& inputSplits,
                        const c10d::AllToAllOptions& options) override;
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool waitAllRanks) override;

 private:
  // Tensors, each with the rank that it goes to or comes from.
  using Routes = std::vector<std::pair<int64_t, at::Tensor>>;

  c10::intrusive_ptr<MpiWork> begin(std::chrono::milliseconds timeout) const;
  WorkPtr move(const Routes& sends, const Routes& receives, std::chrono::milliseconds timeout);
  // Onto every rank if there is no root.
  WorkPtr reduceOnto(std::optional<int64_t> root, const at::Tensor& tensor,
                     const c10d::ReduceOp& op, std::chrono::milliseconds timeout);
  Routes oneForEachRank(const TensorLists& lists, const at::Tensor& like) const;
  void checkRank(int64_t rank) const;

  std::shared_ptr<Communicator> communicator_;
  std::atomic<std::chrono::milliseconds> timeout_;
  Poller poller_;
};

}  // namespace adasum
