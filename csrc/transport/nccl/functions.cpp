#include "transport/nccl/functions.h"

#include "common/failure.h"

namespace adasum {

void NcclFunctions::check(int result) const {
  if (result != kNcclSuccess && result != kNcclInProgress) {
    throw Error({.kind = Failure::Kind::Library,
                 .detail = std::string("NCCL reports: ") + getErrorString(result)});
  }
}

bool NcclFunctions::inProgress(void* communicator) const {
  int state = kNcclSuccess;
  check(getAsyncError(communicator, &state));
  check(state);
  return state == kNcclInProgress;
}

}  // namespace adasum
