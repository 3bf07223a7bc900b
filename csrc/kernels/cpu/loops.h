// The inner loops of the CPU kernels. loops.cpp is built once for each instruction set, and all
// builds give the same bits, so ranks on different processors agree.
#pragma once

#include <vector>

#include "kernels/types.h"

namespace adasum {

struct LoopInputs {
  DType dtype;
  int count;
  const std::byte* const* data;
  int64_t length;
};

struct Loops {
  const char* name;
  // Writes the products of a Gram record, for 2 or more inputs.
  void (*gram)(const LoopInputs& inputs, double* products);
  // See Combination. `result` may be one of the inputs.
  void (*combine)(const LoopInputs& inputs, Op op, const double* weights, double scale,
                  std::byte* result);
};

extern const Loops kPortableLoops;
extern const Loops kAvx2Loops;
extern const Loops kAvx512Loops;

// Those that this processor can run, fastest first.
std::vector<const Loops*> supportedLoops();

}  // namespace adasum
