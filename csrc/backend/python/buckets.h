// DDP's buckets. Each of torch's own accessors would drop the GIL and take it again.
#pragma once

#include <torch/csrc/distributed/c10d/comm.hpp>

#include "backend/c10d/backend.h"

namespace adasum {

// Nothing if the bucket is sparse or complex, which reduceBucket() does not take.
std::optional<Tensors> plainParameters(const c10d::GradBucket& bucket);

// Adasum, with a layer for each parameter. The Work's future holds the bucket's buffer. With a
// mesh, the norms go to the rows of `table` from `firstRow` on.
WorkPtr reduceBucket(Backend& backend, const c10d::GradBucket& bucket, std::shared_ptr<Mesh> mesh,
                     std::vector<int64_t> parameters, const std::optional<at::Tensor>& table,
                     int64_t firstRow, double scale);

// For the last bucket's Work, without the GIL. DDP waits for the future, which neither Ctrl-C can
// end nor blocking_wait make block. On the CPU, a failure is left to the future.
void waitAheadOfDdp(const WorkPtr& work);

}  // namespace adasum
