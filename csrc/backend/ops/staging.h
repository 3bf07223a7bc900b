#pragma once

#include "backend/compat.h"

namespace adasum {

// The tensors of one call as a transport needs them: contiguous and on the host. Those that already
// are serve as they are. Staging any other blocks until the current stream has produced it.
//
// No values are read before readIn(), since an earlier call may have yet to write them.
class Staging {
 public:
  enum Use : uint8_t { kRead = 1, kWrite = 2, kUpdate = kRead | kWrite };

  // With `onDevice`, for a CUDA-aware MPI, staged tensors stay on their device.
  explicit Staging(bool onDevice = false) : onDevice_(onDevice) {}

  // With `copiedAs`, it is a copy in any case. The result lives as long as this does.
  at::Tensor of(const at::Tensor& tensor, Use use, std::optional<at::ScalarType> copiedAs = {});
  // Has readIn() multiply the copies by a tensor of one element.
  void scaleInputs(const at::Tensor& factor);
  bool scalesInputs() const { return factor_.defined(); }

  void readIn() const;
  void writeBack() const;

  c10::ArrayRef<at::Tensor> inputs() const { return inputs_; }
  Tensors outputs() const { return {outputs_.begin(), outputs_.end()}; }
  c10::Device device() const { return device_; }

 private:
  using Copies = std::vector<std::pair<at::Tensor, at::Tensor>>;  // each tensor, and its copy

  void awaitKernelsOn(const at::Tensor& tensor);
  at::Tensor emptyCopyOf(const at::Tensor& tensor, at::ScalarType type) const;
  void runCopies(const std::function<void()>& copy) const;

  bool onDevice_;
  c10::SmallVector<at::Tensor, 2> inputs_;
  c10::SmallVector<at::Tensor, 2> outputs_;
  Copies copiedInputs_;
  Copies copiedOutputs_;
  at::Tensor factor_;
  c10::Device device_ = at::kCPU;
};

}  // namespace adasum
