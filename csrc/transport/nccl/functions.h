// The few of NCCL's functions that we call ourselves, in the library that torch has loaded. Their
// signatures and these values have not changed since NCCL 2.14, so no header is needed.
#pragma once

#include <cstddef>

namespace adasum {

inline constexpr int kNcclSuccess = 0;
inline constexpr int kNcclInProgress = 7;
inline constexpr int kNcclUint8 = 1;

// In the order of _group/nccl.py.
struct NcclFunctions {
  int (*groupStart)();
  int (*groupEnd)();
  int (*send)(void* data, size_t count, int type, int peer, void* communicator, void* stream);
  int (*receive)(void* data, size_t count, int type, int peer, void* communicator, void* stream);
  int (*getAsyncError)(void* communicator, int* error);
  const char* (*getErrorString)(int error);

  // Throws for an error.
  void check(int result) const;
  // Of a communicator. Returns whether a call is still being queued, as on a nonblocking one.
  bool inProgress(void* communicator) const;
};

}  // namespace adasum
