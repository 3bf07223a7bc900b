// User Guide, "Group Calls": groups are a thread's own, they nest, and the outermost end launches.
#include "nccl/group.h"

#include <dlfcn.h>

#include <map>
#include <utility>

namespace simulated {
namespace {

struct Launch {
  cudaStream_t stream;
  std::vector<Operation> operations;
};

thread_local int depth = 0;
thread_local std::map<Communicator*, Launch> pending;

bool isInTorch(const void* code) {
  thread_local std::map<const void*, bool> known;  // dladdr searches all of torch's symbols
  if (Dl_info where{}; !known.contains(code) && dladdr(code, &where) != 0) {
    known[code] = std::string_view(where.dli_fname).ends_with("libtorch_cuda.so");
  }
  return known[code];
}

}  // namespace

ncclResult_t post(const char* call, const void* caller, ncclComm_t comm, cudaStream_t stream,
                  Operation operation) {
  count(call);
  count(isInTorch(caller) ? "NCCL calls by torch" : "other NCCL calls");
  if (toldToFail(call)) {
    return ncclSystemError;
  }
  Communicator& communicator = communicatorOf(comm);
  const auto [launch, isFirst] = pending.try_emplace(&communicator, Launch{stream, {}});
  if (isFirst) {
    communicator.enter();
  } else if (launch->second.stream != stream) {
    fault("a group with several streams on one communicator is not modelled");
  }
  launch->second.operations.push_back(std::move(operation));
  ncclGroupStart();
  return ncclGroupEnd();
}

}  // namespace simulated

using namespace simulated;

ncclResult_t ncclGroupStart() {
  ++depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (depth == 0) {
    return ncclInvalidUsage;
  }
  if (--depth == 0) {
    for (auto& [communicator, launch] : std::exchange(pending, {})) {
      communicator->launch(launch.stream, std::move(launch.operations));
      communicator->leave();
    }
  }
  return ncclSuccess;
}
