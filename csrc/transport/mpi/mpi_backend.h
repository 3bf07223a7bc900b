#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/mpi/poller.h"

namespace adasum {

// The user's sends and receives over MPI. Each has one contiguous tensor.
class MpiBackend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  explicit MpiBackend(std::shared_ptr<Communicator> communicator);

  const std::string getBackendName() const override { return "mpi"; }
  // Our own Work times a wait.
  void setTimeout(std::chrono::milliseconds /*timeout*/) override {}

  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override { return recv(tensors, -1, tag); }
  // The plain barrier that follows it names the missing ranks.
  void monitoredBarrier(const c10d::BarrierOptions& /*options*/, bool /*waitAllRanks*/) override {}

 private:
  std::shared_ptr<Communicator> communicator_;
  Poller poller_;
};

}  // namespace adasum
