// The one way from Python's Reducer into the backend.
#pragma once

#include <pybind11/pybind11.h>

#include "backend/c10d/backend.h"

namespace adasum {

// Reduces a list of gradients, or all those of a dense GradBucket. The Work's future then holds the
// bucket's buffer. Also returns the table of norms, if it `measures` or has a mesh.
std::pair<WorkPtr, std::optional<at::Tensor>> reduceGradients(
    Backend& backend, pybind11::handle gradients, const c10d::ReduceOp& op, double scale,
    std::optional<at::ScalarType> compression, bool measures, std::shared_ptr<Mesh> mesh,
    std::vector<int64_t> layers, bool awaited);

}  // namespace adasum
