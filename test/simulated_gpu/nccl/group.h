#pragma once

#include "nccl/communicator.h"

namespace simulated {

inline Communicator& communicatorOf(ncclComm_t handle) {
  return *reinterpret_cast<Communicator*>(handle);
}

// Adds to this thread's open group, or launches at once. `caller` is an address in the caller's
// code.
ncclResult_t post(const char* call, const void* caller, ncclComm_t comm, cudaStream_t stream,
                  Operation operation);

}  // namespace simulated
