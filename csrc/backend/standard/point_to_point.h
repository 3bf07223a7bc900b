#pragma once

#include "backend/engine/engine.h"
#include "backend/standard/staging.h"
#include "transport/gloo/message_waiter.h"
#include "transport/shared_memory/mailbox.h"

namespace adasum {

// The user's sends and receives, other than over NCCL: through the mailbox if the whole group
// shares memory, and else Gloo's or MPI's own. Each gets a Work that completes by itself.
class PointToPoint {
 public:
  PointToPoint(Engine& engine, std::shared_ptr<Transport> transport, BackendPtr library);

  WorkPtr post(Call call, const Tensors& tensors, int tag);

  // Fails all unfinished messages, now and later.
  void cancel();
  void join();

 private:
  using WorkRef = const c10::intrusive_ptr<Work>&;

  Letter letterFor(WorkRef work, std::span<std::byte> bytes, int tag, Staging staging);
  void matchWithItself(Letter letter);
  WorkPtr postToLibrary(const Call& call, const at::Tensor& staged, int tag);
  void followLibrary(WorkRef work, const WorkPtr& posted, Letter::Done done);

  Engine& engine_;
  std::shared_ptr<Transport> transport_;
  BackendPtr library_;
  std::atomic<Mailbox*> mailbox_ = nullptr;  // the transport's, once used
  std::shared_ptr<MessageWaiter> waiter_ = std::make_shared<MessageWaiter>(*library_);

  std::mutex mutex_;
  std::multimap<int, Letter> toItself_;  // unmatched, by tag
  bool cancelled_ = false;
  // For ends that may take long: those that wait for a device, or for the group's failure.
  SerialQueue finisher_{"adasum-finisher"};
};

}  // namespace adasum
