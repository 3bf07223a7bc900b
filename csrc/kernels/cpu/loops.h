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

// Each may be one of the inputs.
struct LoopOutputs {
  std::byte* result;
  std::byte* duplicate = nullptr;  // if set, gets the result too
};

struct Loops {
  const char* name;
  // Writes the products of a Gram record, for 2 or more inputs.
  void (*gram)(const LoopInputs& inputs, double* products);
  // See Combination. It takes any number of inputs, and a `duplicate` with up to kMaxInputs.
  void (*combine)(const LoopInputs& inputs, Op op, const double* weights, double scale,
                  const LoopOutputs& outputs);
  // Faster than memcpy where one side is in main memory and the other in some core's cache.
  void (*copy)(std::byte* to, const std::byte* from, int64_t bytes);
  // The sum of a hash of each 32-bit word and its place, over `part` of the bytes, which begins at
  // a whole word. So the sums of parts add up. If `copy` is set, it gets that part too.
  uint32_t (*checksum)(const std::byte* data, Range part, std::byte* copy);
};

extern const Loops kPortableLoops;
extern const Loops kAvx2Loops;
extern const Loops kAvx512Loops;

// Those that this processor can run, fastest first.
std::vector<const Loops*> supportedLoops();
const Loops& fastestLoops();

// With whichever of Loops::copy and memcpy is faster for the size.
void copyBytes(std::byte* to, const std::byte* from, int64_t bytes);

}  // namespace adasum
