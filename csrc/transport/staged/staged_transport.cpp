#include "transport/staged/staged_transport.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "transport/abandon.h"
#include "transport/tensors.h"

namespace adasum {

StagedTransport::StagedTransport(Transport& host, c10::Device device)
    : Transport(host.rank(), host.size()), host_(host), device_(device) {}

void StagedTransport::exchange(Messages sends, Messages receives) {
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
  if (host_.traits().takesDeviceMemory) {
    stream.synchronize();
    host_.exchange(sends, receives);
    return;
  }
  // Torch caches pinned memory, and reuses it only after the copies that are queued on it.
  std::vector<at::Tensor> buffers;
  const auto stage = [&](const Message& message) {
    buffers.push_back(at::empty({message.bytes}, hostOptionsFor(device_).dtype(at::kByte)));
    return Message{message.peer, static_cast<std::byte*>(buffers.back().data_ptr()), message.bytes};
  };
  std::vector<Message> hostReceives;
  std::ranges::transform(receives, std::back_inserter(hostReceives), stage);
  std::vector<Message> hostSends;
  for (const Message& message : sends) {
    hostSends.push_back(stage(message));
    buffers.back().copy_(bytesAt(message.data, message.bytes, device_), /*non_blocking=*/true);
  }
  stream.synchronize();

  try {
    host_.exchange(hostSends, hostReceives);
  } catch (...) {
    if (!host_.traits().releasesOnFailure) {
      abandon(buffers);
    }
    throw;
  }
  for (size_t i = 0; i < receives.size(); ++i) {
    bytesAt(receives[i].data, receives[i].bytes, device_).copy_(buffers[i], /*non_blocking=*/true);
  }
}

}  // namespace adasum
