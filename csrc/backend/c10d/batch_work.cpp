#include "backend/c10d/batch_work.h"

#include "backend/engine/work.h"

namespace adasum {

BatchWork::BatchWork(std::vector<WorkPtr> parts)
    : c10d::Work(-1, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

bool BatchWork::isCompleted() {
  return std::ranges::all_of(parts_, &c10d::Work::isCompleted);
}

bool BatchWork::isSuccess() const {
  return !exception();
}

std::exception_ptr BatchWork::exception() const {
  for (const WorkPtr& part : parts_) {
    if (auto error = part->exception()) {
      return error;
    }
  }
  return nullptr;
}

Tensors BatchWork::result() {
  Tensors outputs;
  for (const WorkPtr& part : parts_) {
    std::ranges::copy(part->result(), std::back_inserter(outputs));
  }
  return outputs;
}

void BatchWork::synchronize() {
  std::ranges::for_each(parts_, &c10d::Work::synchronize);
  c10d::Work::synchronize();
}

bool BatchWork::wait(std::chrono::milliseconds timeout) {
  using std::chrono::milliseconds;
  const auto begin = Clock::now();
  for (const WorkPtr& part : parts_) {
    const auto left = timeout - std::chrono::floor<milliseconds>(Clock::now() - begin);
    part->wait(timeout == kNoTimeout ? timeout : std::max(left, milliseconds(1)));
  }
  c10d::Work::synchronize();
  return true;
}

void BatchWork::blockCurrentStream() {
  wait(kNoTimeout);
}

FuturePtr BatchWork::getFuture() {
  c10::List<FuturePtr> futures(c10::FutureType::create(c10::ListType::ofTensors()));
  c10::Device device = at::kCPU;
  for (const WorkPtr& part : parts_) {
    const FuturePtr future = part->getFuture();
    futures.push_back(future);
    device = future->devices().empty() ? device : future->devices()[0];
  }
  FuturePtr joined = makeFuture(device);
  c10::collectAll(futures)->addCallback([futures, joined](c10::ivalue::Future& all) {
    if (all.hasError()) {
      joined->setError(all.exception_ptr());
      return;
    }
    Tensors outputs;
    for (const FuturePtr& future : futures.vec()) {
      future->wait();  // carries its events over to the current stream, and so to `joined`
      std::ranges::copy(future->value().toTensorVector(), std::back_inserter(outputs));
    }
    joined->markCompleted(outputs);
  });
  return joined;
}

}  // namespace adasum
