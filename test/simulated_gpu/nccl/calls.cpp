// User Guide, "Collective Operations" and "Point-to-point communication".
#include <algorithm>
#include <memory>
#include <optional>

#include "nccl/elements.h"
#include "nccl/group.h"

using namespace simulated;

namespace {

constexpr int kAll = -1;
constexpr size_t kLargeBytes = 1 << 20;

// A call in which `sender` gives `count` elements to `receiver`. Either may be all ranks.
struct Pattern {
  int sender = kAll;
  int receiver = kAll;
  bool splits = false;  // each receiver gets a piece of its own
  std::optional<ncclRedOp_t> op{};
};

// src/misc/argcheck.cc, CudaPtrCheck, which NCCL runs only under NCCL_CHECK_POINTERS.
std::byte* onDevice(const void* buffer, size_t bytes, const Communicator& communicator) {
  if (bytes > 0 && deviceOf(buffer) != communicator.device()) {
    fault("NCCL was given memory that is not on its communicator's device");
  }
  return static_cast<std::byte*>(const_cast<void*>(buffer));
}

ncclResult_t collective(const char* call, const void* caller, const void* input, void* output,
                        size_t count, ncclDataType_t type, Pattern pattern, ncclComm_t comm,
                        cudaStream_t stream) {
  const Communicator& communicator = communicatorOf(comm);
  const auto is = [](int role, int rank) { return role == kAll || role == rank; };
  const size_t bytes = count * sizeOf(type);
  const uint64_t kind = std::hash<std::string>()(call);
  const int ranks = communicator.size();
  const int senders = pattern.sender == kAll ? ranks : 1;
  // Calls may be in place, so nothing is written before all has been sent.
  const auto inbox = std::make_shared<std::vector<std::byte>>(senders * bytes);

  // src/enqueue.cc, initAlgoChannels: each algorithm has its connections. Size and op choose it.
  const std::string algorithm = std::string(call) + (bytes < kLargeBytes ? " small" : " large") +
                                (pattern.op == ncclProd ? " product" : "");
  Operation operation{algorithm, {}};
  for (int peer = 0; peer < ranks; ++peer) {
    if (is(pattern.sender, communicator.rank()) && is(pattern.receiver, peer)) {
      std::byte* piece = onDevice(input, bytes, communicator) + (pattern.splits ? peer * bytes : 0);
      operation.transfers.push_back({true, peer, piece, bytes, kind});
    }
    if (is(pattern.sender, peer) && is(pattern.receiver, communicator.rank())) {
      operation.transfers.push_back(
          {false, peer, inbox->data() + peer % senders * bytes, bytes, kind});
    }
  }
  if (is(pattern.receiver, communicator.rank())) {
    operation.finish = [=, result = onDevice(output, bytes, communicator)] {
      if (pattern.op) {
        reduce(inbox->data(), ranks, count, type, *pattern.op, result);
      } else {
        std::ranges::copy(*inbox, result);
      }
    };
  }
  return post(call, caller, comm, stream, std::move(operation));
}

ncclResult_t message(const char* call, const void* caller, bool sends, const void* buffer,
                     size_t bytes, int peer, ncclComm_t comm, cudaStream_t stream) {
  const Transfer transfer{sends, peer, onDevice(buffer, bytes, communicatorOf(comm)), bytes};
  return post(call, caller, comm, stream, {"", {transfer}});
}

}  // namespace

#define THIS_CALL __func__, __builtin_return_address(0)

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return message(THIS_CALL, true, sendbuff, count * sizeOf(datatype), peer, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return message(THIS_CALL, false, recvbuff, count * sizeOf(datatype), peer, comm, stream);
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return collective(THIS_CALL, sendbuff, recvbuff, count, datatype, {.op = op}, comm, stream);
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return collective(THIS_CALL, sendbuff, recvbuff, count, datatype, {.receiver = root, .op = op},
                    comm, stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return collective(THIS_CALL, sendbuff, recvbuff, recvcount, datatype, {.splits = true, .op = op},
                    comm, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return collective(THIS_CALL, sendbuff, recvbuff, sendcount, datatype, {}, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return collective(THIS_CALL, sendbuff, recvbuff, count, datatype, {.splits = true}, comm, stream);
}

ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return collective(THIS_CALL, sendbuff, recvbuff, count, datatype, {.receiver = root}, comm,
                    stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return collective(THIS_CALL, sendbuff, recvbuff, count, datatype, {.sender = root}, comm, stream);
}

ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return collective(THIS_CALL, buff, buff, count, datatype, {.sender = root}, comm, stream);
}
