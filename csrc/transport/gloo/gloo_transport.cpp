#include "transport/gloo/gloo_transport.h"

#include "common/clock.h"
#include "transport/tensors.h"

namespace adasum {

// Gloo cannot read from a peer while it writes to it, and takes turns only between messages.
constexpr int64_t kPieceBytes = 2 << 20;

GlooTransport::GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo)
    : BackgroundTransport(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

void GlooTransport::exchangeWhile(Messages sends, Messages receives,
                                  const std::function<void()>& meanwhile) {
  using std::chrono::milliseconds;
  const auto begin = Clock::now();
  const auto timeLeft = [&] {
    const auto left = begin + waitLimits().timeout - Clock::now();
    return std::max(std::chrono::ceil<milliseconds>(left), milliseconds(1));
  };
  std::vector<std::pair<c10::intrusive_ptr<c10d::Work>, int>> works;  // each with its peer
  const auto post = [&](Messages messages, auto call) {
    for (const Message& message : messages) {
      for (int64_t at = 0; at < message.bytes; at += kPieceBytes) {
        std::vector tensors{
            bytesAt(message.data + at, std::min(kPieceBytes, message.bytes - at), at::kCPU)};
        works.emplace_back(((*gloo_).*call)(tensors, message.peer, kReservedTag), message.peer);
      }
    }
  };
  // Receives go first: Gloo holds a message back until it hears that the receiver is ready.
  post(receives, &c10d::Backend::recv);
  post(sends, &c10d::Backend::send);
  meanwhile();
  for (const auto& [work, peer] : works) {
    while (!monitor_.wait(*work, peer, begin, timeLeft())) {
    }
  }
}

void GlooTransport::disconnect() {
  monitor_.cancel();
  // Gloo's abort() releases nothing, but a receive that times out closes every connection.
  std::vector never{at::empty({1}, at::kByte)};
  for (int tag = kReservedTag + 1; tag <= kReservedTag + kReservedTags; ++tag) {
    for (int step = 1; step < size(); ++step) {
      try {
        gloo_->recv(never, (rank() + step) % size(), tag)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): failing is the purpose
      }
    }
  }
}

}  // namespace adasum
