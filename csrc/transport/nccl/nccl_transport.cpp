#include "transport/nccl/nccl_transport.h"

#include "transport/tensors.h"

namespace adasum {

NcclTransport::NcclTransport(c10::intrusive_ptr<c10d::Backend> nccl, c10::Device device)
    : Transport(nccl->getRank(), nccl->getSize()), nccl_(std::move(nccl)), device_(device) {}

void NcclTransport::exchange(Messages sends, Messages receives) {
  if (sends.empty() && receives.empty()) {
    return;
  }
  // NCCL runs messages side by side only inside a group.
  nccl_->startCoalescing();
  try {
    for (const Message& message : receives) {
      std::vector tensors{bytesAt(message.data, message.bytes, device_)};
      nccl_->recv(tensors, message.peer, 0);
    }
    for (const Message& message : sends) {
      std::vector tensors{bytesAt(message.data, message.bytes, device_)};
      nccl_->send(tensors, message.peer, 0);
    }
  } catch (...) {
    nccl_->endCoalescing();
    throw;
  }
  if (const auto work = nccl_->endCoalescing()) {
    work->synchronize();  // orders the current stream; the host goes on
  }
}

}  // namespace adasum
