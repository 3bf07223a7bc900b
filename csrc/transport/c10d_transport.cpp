#include "transport/c10d_transport.h"

namespace adasum {

at::Tensor tensorAt(std::byte* data, c10::IntArrayRef sizes, const at::TensorOptions& options) {
  return at::for_blob(data, sizes).options(options).target_device(options.device()).make_tensor();
}

at::Tensor bytesAt(std::byte* data, int64_t bytes, c10::Device device) {
  return tensorAt(data, bytes, at::device(device).dtype(at::kByte));
}

C10dTransport::C10dTransport(c10::intrusive_ptr<c10d::Backend> backend, c10::Device device)
    : Transport(backend->getRank(), backend->getSize()),
      backend_(std::move(backend)),
      device_(device) {}

std::vector<c10::intrusive_ptr<c10d::Work>> C10dTransport::post(Messages sends, Messages receives) {
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
  // Receives go first: Gloo holds a message back until it hears that the receiver is ready.
  for (const Message& message : receives) {
    std::vector tensors{bytesAt(message.data, message.bytes, device_)};
    works.push_back(backend_->recv(tensors, message.peer, kReservedTag));
  }
  for (const Message& message : sends) {
    std::vector tensors{bytesAt(message.data, message.bytes, device_)};
    works.push_back(backend_->send(tensors, message.peer, kReservedTag));
  }
  return works;
}

void C10dTransport::exchange(Messages sends, Messages receives) {
  if (sends.empty() && receives.empty()) {
    return;
  }
  if (device_.is_cpu()) {
    using std::chrono::milliseconds;
    const auto deadline = std::chrono::steady_clock::now() + timeout();
    for (const auto& work : post(sends, receives)) {
      const auto left = deadline - std::chrono::steady_clock::now();
      work->wait(std::max(std::chrono::ceil<milliseconds>(left), milliseconds(1)));
    }
    return;
  }
  // NCCL runs messages side by side only inside a group.
  backend_->startCoalescing();
  try {
    post(sends, receives);
  } catch (...) {
    backend_->endCoalescing();
    throw;
  }
  if (const auto work = backend_->endCoalescing()) {
    work->wait();  // orders the current stream; the host goes on
  }
}

void disconnectGloo(c10d::Backend& gloo) {
  // Gloo's abort() releases nothing, but a receive that times out closes every connection of its
  // context. Tags pick the context, of which there is one for each network interface.
  std::vector never{at::empty({1}, at::kByte)};
  for (int tag = kReservedTag + 1; tag <= kReservedTag + kReservedTags; ++tag) {
    for (int step = 1; step < gloo.getSize(); ++step) {
      try {
        gloo.recv(never, (gloo.getRank() + step) % gloo.getSize(), tag)
            ->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): failing is the purpose
      }
    }
  }
}

}  // namespace adasum
