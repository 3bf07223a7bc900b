#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/transport.h"

namespace adasum {

// Queues messages on the current stream, through torch's NCCL backend.
class NcclTransport final : public Transport {
 public:
  NcclTransport(c10::intrusive_ptr<c10d::Backend> nccl, c10::Device device);

  void exchange(Messages sends, Messages receives) override;

 private:
  c10::intrusive_ptr<c10d::Backend> nccl_;
  c10::Device device_;
};

}  // namespace adasum
