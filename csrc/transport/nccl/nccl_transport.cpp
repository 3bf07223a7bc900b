#include "transport/nccl/nccl_transport.h"

#include <thread>

#include "common/clock.h"
#include "transport/streams.h"
#include "transport/tensors.h"

namespace adasum {
namespace {

// NCCL runs messages side by side only inside a group.
struct MessageGroup {
  std::vector<Message> sends;
  std::vector<Message> receives;

  void queueDirectly(const Nccl& owner, const NcclFunctions& nccl, void* communicator,
                     void* stream) const {
    const auto queue = [&](auto call, const std::vector<Message>& messages) {
      for (const auto& [peer, data, bytes] : messages) {
        nccl.check(call(data, bytes, kNcclUint8, peer, communicator, stream));
      }
    };
    nccl.check(nccl.groupStart());
    try {
      queue(nccl.receive, receives);
      queue(nccl.send, sends);
    } catch (...) {
      nccl.groupEnd();
      throw;
    }
    const int result = nccl.groupEnd();
    nccl.check(result);
    while (result == kNcclInProgress && owner.open() && nccl.inProgress(communicator)) {
      std::this_thread::yield();
    }
  }

  void queueThroughTorch(c10d::Backend& nccl, c10::Device device) const {
    const auto queue = [&](auto call, const std::vector<Message>& messages) {
      for (const auto& [peer, data, bytes] : messages) {
        std::vector tensors{bytesAt(data, bytes, device)};
        (nccl.*call)(tensors, peer, 0);
      }
    };
    nccl.startCoalescing();
    try {
      queue(&c10d::Backend::recv, receives);
      queue(&c10d::Backend::send, sends);
    } catch (...) {
      nccl.endCoalescing();
      throw;
    }
    nccl.endCoalescing()->synchronize();  // orders the current stream; the host goes on
  }
};

}  // namespace

NcclTransport::NcclTransport(std::shared_ptr<Nccl> nccl, c10::Device device, void* stream)
    : Transport(nccl->backend().getRank(), nccl->backend().getSize()),
      nccl_(std::move(nccl)),
      device_(device),
      stream_(stream) {}

void NcclTransport::beginCall(Nccl::KeepWaiting keepWaiting, std::weak_ptr<const void> buffers) {
  keepWaiting_ = std::move(keepWaiting);
  buffers_ = std::move(buffers);
  if (!std::exchange(started_, true)) {
    // Torch starts a communicator only in a call that all ranks make together.
    const auto start = [nccl = nccl_, device = device_] {
      std::vector token{at::zeros({1}, at::device(device))};
      nccl->backend().allreduce(token, {.asyncOp = false});
    };
    nccl_->run(device_, std::array{Nccl::Link{c10d::OpType::BARRIER}}, start, keepWaiting_);
    // The exchanges connect next, and must not be left behind with this kernel still waiting.
    const c10::Stream stream = currentStream(device_);
    for (const auto begin = Clock::now(); !stream.query(); pause(Clock::now() - begin)) {
      keepWaiting_();
      nccl_->throwIfFailed(device_);
    }
  }
}

void NcclTransport::exchange(Messages sends, Messages receives) {
  std::vector<Nccl::Link> links;
  for (const Message& message : sends) {
    links.push_back({c10d::OpType::SEND, message.peer, /*batched=*/true});
  }
  for (const Message& message : receives) {
    links.push_back({c10d::OpType::RECV, message.peer, /*batched=*/true});
  }
  if (links.empty()) {
    return;
  }
  const auto queue =
      [group = MessageGroup{{sends.begin(), sends.end()}, {receives.begin(), receives.end()}},
       nccl = nccl_, device = device_, stream = stream_, buffers = buffers_.lock()] {
        if (const auto& functions = nccl->functions()) {
          group.queueDirectly(*nccl, *functions, nccl->communicator(device), stream);
        } else {
          group.queueThroughTorch(nccl->backend(), device);
        }
      };
  nccl_->run(device_, links, queue, keepWaiting_);
}

}  // namespace adasum
