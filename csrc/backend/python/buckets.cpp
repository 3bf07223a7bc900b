#include "backend/python/buckets.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/utils/pybind.h>

#include "backend/tensors/allocator.h"

namespace adasum {

std::optional<Tensors> plainParameters(const c10d::GradBucket& bucket) {
  Tensors parameters = bucket.getParameters();
  if (bucket.getBuffer().is_sparse() || parameters.at(0).is_complex()) {
    return std::nullopt;
  }
  return parameters;
}

WorkPtr reduceBucket(Backend& backend, const c10d::GradBucket& bucket, std::shared_ptr<Mesh> mesh,
                     std::vector<int64_t> parameters, const std::optional<at::Tensor>& table,
                     int64_t firstRow, double scale) {
  const c10::IValue buffer =
      torch::jit::toIValue(pybind11::cast(bucket.getBuffer()), c10::PyObjectType::get());
  const pybind11::gil_scoped_release released;
  if (mesh && bucket.getBuffer().is_cpu() && backend.lendsMemory()) {
    moveToSharedHeap(bucket.getBuffer());  // nothing else touches a bucket that is ready
  }
  GroupedOptions options{.op = kAdasumOp, .postscale = scale, .futureValue = buffer};
  if (table) {
    options.norms = table->narrow(0, firstRow, std::ssize(parameters));
    options.onMesh = {std::move(mesh), std::move(parameters)};
  }
  WorkPtr work = backend.groupedAllReduce(bucket.getGradients(), std::move(options));
  if (bucket.isLast()) {
    waitAheadOfDdp(work);
  }
  return work;
}

void waitAheadOfDdp(const WorkPtr& work) {
  const OperationPtr operation = dynamic_cast<Work&>(*work).operation();
  if (!operation->call().device.is_cpu()) {
    work->wait();
    return;
  }
  const auto wait = [operation] {
    const InterruptibleScope scope;
    withoutGil([&] { operation->blockThread(); });
  };
  // The rest of the backward pass may go on meanwhile. DDP queues its own wait after this one.
  if (torch::autograd::get_current_node()) {
    torch::autograd::Engine::get_default_engine().queue_callback(wait);
  } else {
    wait();
  }
}

}  // namespace adasum
