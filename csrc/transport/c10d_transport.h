#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/transport.h"

namespace adasum {

// Keeps our messages apart from the user's sends and receives on the same connections.
inline constexpr int kReservedTag = 0x7ADA5000;
// So many tags after it are never sent on; see disconnectGloo.
inline constexpr int kReservedTags = 16;

// Sends and receives through one of torch's backends: Gloo for host memory, or NCCL for a device.
class C10dTransport final : public Transport {
 public:
  C10dTransport(c10::intrusive_ptr<c10d::Backend> backend, c10::Device device);

  void exchange(Messages sends, Messages receives) override;

 private:
  std::vector<c10::intrusive_ptr<c10d::Work>> post(Messages sends, Messages receives);

  c10::intrusive_ptr<c10d::Backend> backend_;
  c10::Device device_;
};

// Memory that we own, as torch's calls want it.
at::Tensor tensorAt(std::byte* data, c10::IntArrayRef sizes, const at::TensorOptions& options);
at::Tensor bytesAt(std::byte* data, int64_t bytes, c10::Device device);

// Fails all that is pending on a Gloo backend, here and on its peers.
void disconnectGloo(c10d::Backend& gloo);

}  // namespace adasum
