// The one way from Python's Reducer into the backend.
#pragma once

#include <pybind11/pybind11.h>

#include "backend/c10d/backend.h"

namespace adasum {

// Hands out tables of zeros. It clears many at once, so that a bucket costs a GPU no extra kernel.
class NormTables {
 public:
  // With the GIL held.
  at::Tensor take(int64_t rows, int64_t columns, c10::Device device);

 private:
  struct Stock {
    at::Tensor zeros;
    int64_t taken = 0;
  };
  std::unordered_map<c10::Stream, Stock> stocks_;  // by the stream that has cleared them
};

// Reduces a list of gradients, or all those of a dense GradBucket. The Work's future then holds the
// bucket's buffer. With `tables`, which a mesh needs, it also returns a table of norms.
std::pair<WorkPtr, std::optional<at::Tensor>> reduceGradients(
    Backend& backend, pybind11::handle gradients, const c10d::ReduceOp& op, double scale,
    std::optional<at::ScalarType> compression, NormTables* tables, std::shared_ptr<Mesh> mesh,
    std::vector<int64_t> layers, bool awaited);

}  // namespace adasum
