// Open MPI's manual, MPIX_Query_cuda_support. Simulated device memory is host memory, so any MPI
// can pose as a CUDA-aware one. Like a real one, it knows nothing of streams.
#include <cstdlib>

extern "C" int MPIX_Query_cuda_support() {
  return std::getenv("SIMULATED_GPU_AWARE_MPI") != nullptr ? 1
                                                           : 0;  // NOLINT(concurrency-mt-unsafe)
}
