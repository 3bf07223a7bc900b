#pragma once

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <functional>

#include "kernels/types.h"

namespace adasum {

// Torch's own threads, through the entry point that needs no OpenMP at build time.
inline void onTorchThreads(int64_t count, const std::function<void(Range)>& body) {
  const auto piece = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<const std::function<void(Range)>*>(context))({begin, end});
  };
  auto* context = const_cast<std::function<void(Range)>*>(&body);
  TORCH_CHECK(torch_parallel_for(0, count, 1, piece, context) == AOTI_TORCH_SUCCESS,
              "a CPU kernel failed");
}

}  // namespace adasum
