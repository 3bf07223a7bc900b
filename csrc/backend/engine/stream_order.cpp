#include "backend/engine/stream_order.h"

#include "backend/tensors/memory.h"

namespace adasum {
namespace {

// The first that ends after `address`.
auto firstBeyond(auto& uses, uintptr_t address) {
  const auto next = uses.upper_bound(address);
  return next != uses.begin() && std::prev(next)->second.end > address ? std::prev(next) : next;
}

}  // namespace

// Neighbours in a list that share a storage, as a bucket's layers do, get one range.
StreamOrder::Memory StreamOrder::memoryOf(c10::ArrayRef<at::Tensor> inputs,
                                          c10::ArrayRef<at::Tensor> outputs) {
  Memory ranges;
  for (const c10::ArrayRef<at::Tensor> tensors : {inputs, outputs}) {
    const at::Tensor* before = nullptr;
    for (const at::Tensor& tensor : tensors) {
      if (!tensor.defined() || !isDense(tensor) || tensor.numel() == 0) {
        continue;
      }
      const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
      const uintptr_t end = begin + bytesSpannedBy(tensor);
      if (before != nullptr && tensor.is_alias_of(*before)) {
        ranges.back() = {std::min(begin, ranges.back().begin), std::max(end, ranges.back().end)};
      } else {
        ranges.push_back({begin, end});
      }
      before = &tensor;
    }
  }
  return ranges;
}

void StreamOrder::follow(const Call& call, const Memory& memory) const {
  c10::SmallVector<OperationPtr, 4> earlier;
  std::unique_lock lock(mutex_);
  for (const auto [begin, end] : memory) {
    for (auto use = firstBeyond(uses_, begin); use != uses_.end() && use->first < end; ++use) {
      earlier.push_back(use->second.latest.lock());
    }
  }
  lock.unlock();
  for (const OperationPtr& operation : earlier) {
    // Grouped calls share the side stream.
    if (!operation || hasEnded(operation->state()) || (call.grouped && operation->call().grouped)) {
      continue;
    }
    if (!operation->usesStream()) {
      operation->blockThread();
    } else if (!operation->blocks(currentStream(call.device))) {
      operation->blockCurrentStream();
    }
  }
}

void StreamOrder::add(const OperationPtr& operation, const Memory& memory) {
  const std::scoped_lock lock(mutex_);
  for (const auto [begin, end] : memory) {
    for (auto use = firstBeyond(uses_, begin); use != uses_.end() && use->first < end;) {
      if (use->second.end > end) {
        uses_.emplace(end, use->second);
      }
      if (use->first < begin) {
        (use++)->second.end = begin;
      } else {
        use = uses_.erase(use);
      }
    }
    uses_.emplace(begin, Use{end, operation});
  }
  if (uses_.size() > sweepAt_) {
    std::erase_if(uses_, [](const auto& use) { return use.second.latest.expired(); });
    sweepAt_ = 2 * uses_.size();  // keeps the cost of a call constant
  }
}

}  // namespace adasum
