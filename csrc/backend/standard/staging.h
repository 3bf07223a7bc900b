#pragma once

#include "backend/compat.h"

namespace adasum {

// The tensors of one call as a transport needs them: contiguous and on the host. Those that already
// are serve as they are. Staging any other blocks until the current stream has produced it.
class Staging {
 public:
  enum Use : uint8_t { kRead = 1, kWrite = 2, kUpdate = kRead | kWrite };

  // With `onDevice`, for a CUDA-aware MPI, staged tensors stay on their device.
  explicit Staging(bool onDevice = false) : onDevice_(onDevice) {}

  // With `copiedAs`, it is a copy in any case. The result lives as long as this does.
  at::Tensor of(const at::Tensor& tensor, Use use, std::optional<at::ScalarType> copiedAs = {});

  void afterWriteBack(std::function<void()> step) { steps_.push_back(std::move(step)); }
  void writeBack() const;

  c10::ArrayRef<at::Tensor> inputs() const { return inputs_; }
  Tensors outputs() const { return {outputs_.begin(), outputs_.end()}; }
  c10::Device device() const { return device_; }

 private:
  bool onDevice_;
  c10::SmallVector<at::Tensor, 2> inputs_;
  c10::SmallVector<at::Tensor, 2> outputs_;
  Tensors copiedInputs_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copiedOutputs_;  // each output, and its copy
  std::vector<std::function<void()>> steps_;
  c10::Device device_ = at::kCPU;
};

}  // namespace adasum
