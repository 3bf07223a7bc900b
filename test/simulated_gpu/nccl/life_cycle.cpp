// User Guide, "Communicator Creation and Management Functions". All communicators are blocking.
#include <random>

#include "nccl/group.h"

using namespace simulated;

namespace {

std::mutex mutex;
auto& communicators = *new std::vector<Communicator*>;

}  // namespace

extern "C" void simulatedLoseNetwork() {
  const std::scoped_lock lock(mutex);
  for (Communicator* communicator : communicators) {
    communicator->loseNetwork();
  }
}

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "a simulated error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  return "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  std::random_device random;
  *uniqueId = {};
  ("nccl-" + std::to_string(random()) + std::to_string(random()))
      .copy(uniqueId->internal, sizeof(uniqueId->internal));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  count("communicators with maxCTAs " + std::to_string(config->maxCTAs));
  if (toldToFail(__func__)) {
    return ncclSystemError;
  }
  auto* communicator = new Communicator(commId.internal, rank, nranks);
  *comm = reinterpret_cast<ncclComm_t>(communicator);
  const std::scoped_lock lock(mutex);
  return communicators.emplace_back(communicator)->asyncError();
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = communicatorOf(comm).size();
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = communicatorOf(comm).rank();
  return ncclSuccess;
}

// src/init.cc: a null communicator is an error here, and is ignored by the next two.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  if (comm == nullptr) {
    return ncclInvalidArgument;
  }
  *asyncError = communicatorOf(comm).asyncError();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  count(__func__);
  if (comm != nullptr) {
    communicatorOf(comm).abort();
  }
  return toldToFail(__func__) ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  count(__func__);
  if (comm != nullptr) {
    communicatorOf(comm).destroy();
  }
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  communicatorOf(comm).finalize();
  return ncclSuccess;
}
