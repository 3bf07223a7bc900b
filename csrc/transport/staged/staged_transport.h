#pragma once

#include <ATen/core/Tensor.h>

#include "transport/transport.h"

namespace adasum {

// Carries a device's memory over a transport for host memory. Blocks the calling thread.
class StagedTransport final : public Transport {
 public:
  StagedTransport(Transport& host, c10::Device device);

  void exchange(Messages sends, Messages receives) override;

 private:
  Transport& host_;
  c10::Device device_;
};

}  // namespace adasum
