#pragma once

#include "backend/ops/host_call.h"

namespace adasum {

// Checks and stages the next tensor of an allreduce.
at::Tensor addSparse(HostCall& call, const at::Tensor& tensor, const c10d::ReduceOp& op);
// Each of `staged` ends as the SUM or AVG of all of them on all ranks.
void allReduceSparse(Rounds& rounds, const Tensors& staged, c10d::ReduceOp::RedOpType op);

}  // namespace adasum
