#include "transport/mpi/mpi_backend.h"

namespace adasum {
namespace {

Message messageOf(const at::Tensor& tensor, int peer, int tag) {
  TORCH_CHECK_VALUE(tag >= 0, "adasum: a tag must not be negative");
  return {peer, static_cast<std::byte*>(tensor.data_ptr()), static_cast<int64_t>(tensor.nbytes())};
}

}  // namespace

MpiBackend::MpiBackend(std::shared_ptr<Communicator> communicator)
    : c10d::Backend(communicator->rank(), communicator->size()),
      communicator_(std::move(communicator)),
      poller_(communicator_) {}

MpiBackend::WorkPtr MpiBackend::send(Tensors& tensors, int peer, int tag) {
  auto work = c10::make_intrusive<MpiWork>(tensors[0]);
  communicator_->send(work->requests, Communicator::kUser, messageOf(tensors[0], peer, tag), tag);
  return poller_.follow(std::move(work));
}

MpiBackend::WorkPtr MpiBackend::recv(Tensors& tensors, int peer, int tag) {
  auto work = c10::make_intrusive<MpiWork>(tensors[0]);
  communicator_->receive(work->requests, Communicator::kUser, messageOf(tensors[0], peer, tag),
                         tag);
  return poller_.follow(std::move(work));
}

}  // namespace adasum
