// The project's CUDA source, compiled for the host, with its launches on the simulated streams.
#include <cuda_runtime.h>

#include "kernels/cuda/cuda_device.cu"
#include "simulator.h"

bool launchOnHost(cudaStream_t stream, std::function<void()> kernel) {
  simulated::count("our kernels");
  if (simulated::toldToFail("cudaLaunchKernelEx")) {
    return false;
  }
  simulated::launchKernel(stream, std::move(kernel));
  return true;
}
