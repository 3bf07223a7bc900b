#pragma once

#include <map>

#include "backend/engine/operation.h"

namespace adasum {

// Where NCCL is in use, a group's collectives run on the side stream, on NCCL's, on the caller's or
// on the host. NCCL orders only their messages, and not the kernels and copies around those. So a
// call on memory that an unfinished one uses must wait for that one. Others stay free to overlap.
class StreamOrder {
 public:
  struct Range {
    uintptr_t begin;
    uintptr_t end;
  };
  using Memory = c10::SmallVector<Range, 4>;

  static Memory memoryOf(c10::ArrayRef<at::Tensor> inputs, c10::ArrayRef<at::Tensor> outputs = {});

  // Before `call` touches its tensors: does what synchronize() on the earlier calls' Works would.
  void follow(const Call& call, const Memory& memory) const;
  void add(const OperationPtr& operation, const Memory& memory);

 private:
  struct Use {
    uintptr_t end;
    std::weak_ptr<Operation> latest;
  };

  mutable std::mutex mutex_;
  std::map<uintptr_t, Use> uses_;  // of disjoint ranges of addresses, by their beginning
  size_t sweepAt_ = 0;
};

}  // namespace adasum
