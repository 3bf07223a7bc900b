#pragma once

#include "backend/compat.h"
#include "collectives/agreement.h"
#include "collectives/mesh.h"

namespace adasum {

// Makes an Adasum a reduction of gradients. Its tensors have one dtype and do not overlap. With
// several shards each is a matrix, with a contiguous row for each shard, and only this rank's own
// row gets the result.
struct OnMesh {
  std::shared_ptr<const Mesh> mesh;
  // Which parameter each tensor belongs to. Shapes cannot tell, since they differ between columns.
  std::vector<int64_t> parameters;
};

struct GroupedOptions {
  c10d::ReduceOp op;
  double prescale = 1;
  double postscale = 1;
  std::optional<at::Tensor> norms;  // see Reduction
  std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
  bool awaited = false;  // the caller will wait for it at once
  OnMesh onMesh = {};
  c10::IValue futureValue = {};  // see Task
};

// An Adasum or grouped allreduce, checked and ready for a schedule.
class Request {
 public:
  // Throws if the call cannot be served, with nothing changed.
  Request(Tensors tensors, const GroupedOptions& options);

  const Tensors& tensors() const { return tensors_; }
  const std::optional<at::Tensor>& norms() const { return norms_; }
  const Reduction& reduction() const { return reduction_; }
  c10::Device device() const { return tensors_[0].device(); }

  Signature signature() const;

  // Hands `reduce` one payload for each dtype, in order of first appearance. If any tensor is
  // strided, these are copies, which are written back only if `reduce` returns.
  void run(Context& context, const std::function<void(std::span<const Payload>)>& reduce) const;

 private:
  Payload chunksAsPayload() const;

  Tensors tensors_;
  std::optional<at::Tensor> norms_;
  OnMesh onMesh_;
  Reduction reduction_;
};

// A complex tensor counts as a real one of twice the length.
std::optional<DType> dtypeOf(const at::Tensor& tensor);

std::optional<Op> opOf(const c10d::ReduceOp& op);

// Whether a Request can serve this call, or else it is a standard one.
bool isGroupable(const Tensors& tensors, const c10d::ReduceOp& op);

}  // namespace adasum
