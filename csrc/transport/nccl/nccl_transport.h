#pragma once

#include "transport/nccl/nccl.h"
#include "transport/transport.h"

namespace adasum {

// Queues messages on one stream, which must be the current one. They go straight to the
// communicator of torch's NCCL backend, since that backend would add two streams' worth of events
// to each.
class NcclTransport final : public Transport {
 public:
  // `stream` is a cudaStream_t.
  NcclTransport(std::shared_ptr<Nccl> nccl, c10::Device device, void* stream);

  // Before a call's exchanges. The first is a collective. If an exchange has to be left behind, it
  // keeps `buffers`.
  void beginCall(Nccl::KeepWaiting keepWaiting, std::weak_ptr<const void> buffers);
  void exchange(Messages sends, Messages receives) override;

 private:
  std::shared_ptr<Nccl> nccl_;
  c10::Device device_;
  void* stream_;
  bool started_ = false;
  Nccl::KeepWaiting keepWaiting_;
  std::weak_ptr<const void> buffers_;
};

}  // namespace adasum
