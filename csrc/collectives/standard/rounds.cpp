#include "collectives/standard/rounds.h"

#include <utility>

namespace adasum {
namespace {

// Between steps of the messages.
constexpr int64_t kCopyStrideBytes = 64 << 10;

}  // namespace

Rounds::Rounds(Context& context, const Schedule& schedule, const Signature& signature,
               const std::function<void()>& agreed)
    : context_(context), schedule_(schedule), signature_(signature), whenAgreed_(agreed) {
  context.transport.sharedBuffers();  // which settles its traits
  traits_ = context.transport.traits();
  clear();
}

void Rounds::clear() {
  sends_.clear();
  receives_.clear();
  copies_.clear();
}

void Rounds::send(int peer, Bytes bytes) {
  if (!bytes.empty() && peer != rank()) {
    sends_.push_back({peer, bytes.data(), std::ssize(bytes)});
  }
}

void Rounds::receive(int peer, Bytes bytes) {
  if (!bytes.empty() && peer != rank()) {
    receives_.push_back({peer, bytes.data(), std::ssize(bytes)});
  }
}

void Rounds::copy(Bytes from, Bytes to) {
  if (from.empty() || from.data() == to.data()) {
    return;
  }
  if (traits_.takesDeviceMemory) {  // which we could not copy ourselves
    sends_.push_back({rank(), from.data(), std::ssize(from)});
    receives_.push_back({rank(), to.data(), std::ssize(from)});
  } else {
    copies_.push_back({to.data(), from.data(), std::ssize(from)});
  }
}

// Attaching saves a round and costs two copies.
bool Rounds::attaches() const {
  return !agreed_ && schedule_.agreesDirectly() && traits_.overSockets;
}

void Rounds::agree() {
  if (!std::exchange(agreed_, true)) {
    schedule_.agree(context_, signature_);
    whenAgreed_();
  }
}

void Rounds::run() {
  if (attaches()) {
    agreed_ = true;
    agreeAndDeliver(context_, signature_, sends_, receives_);
    whenAgreed_();
  }
  agree();
  auto copy = copies_.begin();
  const auto copySome = [this, &copy] {
    const Copy part{copy->to, copy->from, std::min(copy->bytes, kCopyStrideBytes)};
    context_.device.copy({&part, 1});
    *copy = {part.to + part.bytes, part.from + part.bytes, copy->bytes - part.bytes};
    copy += copy->bytes > 0 ? 0 : 1;
    return copy != copies_.end();
  };
  if (!copies_.empty()) {
    context_.transport.exchangeBeside(sends_, receives_, copySome);
  } else if (!sends_.empty() || !receives_.empty()) {
    context_.transport.exchange(sends_, receives_);
  }
  clear();
}

void Rounds::runInPlace(const std::function<void(Messages)>& use) {
  if (attaches()) {
    const std::vector<Message> receives = receives_;
    run();
    use(receives);
    return;
  }
  agree();
  context_.transport.exchangeInPlace(sends_, receives_, use);
  clear();
}

void Rounds::reduceBySchedule(const Payload& payload, const Reduction& reduction) {
  if (std::exchange(agreed_, true)) {
    schedule_.reduce(context_, payload, reduction);
  } else {
    schedule_.agreeAndReduce(context_, signature_, payload, reduction, whenAgreed_);
  }
}

}  // namespace adasum
