#include "simulator.h"

extern "C" int MPIX_Query_cuda_support() {
  return simulated::setting("SIMULATED_GPU_AWARE_MPI", 0, 0, 1);
}
