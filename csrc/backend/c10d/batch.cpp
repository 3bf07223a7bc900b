#include "backend/c10d/batch.h"

#include "backend/c10d/batch_work.h"

namespace adasum {
namespace {

thread_local std::map<uint64_t, Batch> openBatches;

}  // namespace

Batch* Batch::current(uint64_t owner) {
  const auto found = openBatches.find(owner);
  return found == openBatches.end() ? nullptr : &found->second;
}

void Batch::open(uint64_t owner) {
  take(owner).submitHeld();  // of a manager that was left by an exception
  openBatches.emplace(owner, Batch());
}

Batch Batch::take(uint64_t owner) {
  auto node = openBatches.extract(owner);
  return node ? std::move(node.mapped()) : Batch();
}

void Batch::hold(const std::shared_ptr<Group>& group, StandardCall standard) {
  if (held_.empty()) {
    group_ = group;
  }
  const c10::Stream stream = currentStream(standard.call.device);
  held_.push_back({std::move(standard), stream});
}

void Batch::submitHeld() {
  if (std::vector<HeldCall> held = std::exchange(held_, {}); !held.empty()) {
    const std::shared_ptr<Group> group = group_.lock();
    if (!group) {
      std::rethrow_exception(backendError(refusalMessage({Failure::Kind::DestroyedUnfinished})));
    }
    std::vector<Call> calls;
    std::ranges::transform(held, std::back_inserter(calls),
                           [](const HeldCall& each) { return each.standard.call; });
    const auto made = std::make_shared<std::atomic<size_t>>();
    const auto make = [&] {
      return submitToNccl(group->engine(), group->devices(), std::move(held), made);
    };
    add(group->attempt(calls, make, made.get()));
  }
}

WorkPtr Batch::end() {
  submitHeld();
  return works_.size() == 1 ? works_[0]
                            : WorkPtr(c10::make_intrusive<BatchWork>(std::move(works_)));
}

}  // namespace adasum
