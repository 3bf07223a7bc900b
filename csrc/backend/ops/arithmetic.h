// Which op goes with which dtype, and how the kernels then take it. Every reduction asks here,
// grouped or standard, so they all agree.
#pragma once

#include "backend/compat.h"
#include "collectives/standard/reductions.h"

namespace adasum {

struct Arithmetic {
  Fold fold;
  // If set, the kernels get copies of this type: one that they take, or that holds the sum.
  std::optional<at::ScalarType> stagedAs;
  at::Tensor factor;     // PREMUL_SUM's, for the copies. As on NCCL, each rank has its own.
  bool divides = false;  // the sum afterwards, since the kernels take no mean of integers
};

// Throws if tensor `index` of `call` is not dense, or has a dtype that `op` does not take.
Arithmetic arithmeticOf(const at::Tensor& tensor, const c10d::ReduceOp& op, const char* call,
                        size_t index = 0);

// A complex tensor counts as a real one of twice the length.
std::optional<DType> dtypeOf(at::ScalarType type);

// Of 64-bit integers, in place and towards zero, as on NCCL.
void divide(const at::Tensor& sums, int ranks);

}  // namespace adasum
