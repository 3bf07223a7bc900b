#pragma once

#include "backend/compat.h"

namespace adasum {

// The tensors of one call as Gloo needs them: contiguous and on the host. Those that already are
// serve as they are. Staging any other blocks until the current stream has produced it.
class Staging {
 public:
  enum Use : uint8_t { kRead = 1, kWrite = 2, kUpdate = kRead | kWrite };

  // With `onDevice`, for a CUDA-aware MPI, staged tensors stay on their device.
  explicit Staging(bool onDevice = false) : onDevice_(onDevice) {}

  at::Tensor of(const at::Tensor& tensor, Use use);
  Tensors of(const Tensors& tensors, Use use);
  TensorLists of(const TensorLists& lists, Use use);

  // Adds a step to run when the data has arrived, before the staged outputs are written back.
  void then(std::function<void()> step) { steps_.push_back(std::move(step)); }
  void writeBack() const;

  const Tensors& inputs() const { return inputs_; }
  const Tensors& outputs() const { return outputs_; }
  const Tensors& stagedOutputs() const { return written_; }
  c10::Device device() const { return device_; }

 private:
  bool onDevice_;
  Tensors inputs_;
  Tensors outputs_;
  Tensors written_;  // each output as staged
  std::vector<std::function<void()>> steps_;
  c10::Device device_ = at::kCPU;
};

// The same memory in a dtype that Gloo will move.
at::Tensor movable(const at::Tensor& tensor);
Tensors movable(Tensors tensors);
TensorLists movable(TensorLists lists);

}  // namespace adasum
