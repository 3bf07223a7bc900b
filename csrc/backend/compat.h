// Where the supported versions of torch differ. The virtuals that 2.14 renamed are overridden and
// called by their old names, which every version forwards.
#pragma once

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
#define ADASUM_HAS_GATHER_INTO_TENSOR 1
#else
#define ADASUM_HAS_GATHER_INTO_TENSOR 0
#endif

// Before torch could reconfigure a backend, its rank and size were constants.
#ifdef C10D_BACKEND_HAS_RECONFIGURE
#define ADASUM_CAN_CHANGE_RANKS 1
#else
#define ADASUM_CAN_CHANGE_RANKS 0
#endif

namespace adasum {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

// The one value that no stock backend accepts. A supplement would be dropped on the way here.
inline constexpr auto kAdasumOp = c10d::ReduceOp::UNUSED;

}  // namespace adasum
