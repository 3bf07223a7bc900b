#pragma once

#include "backend/engine/engine.h"
#include "backend/standard/staging.h"
#include "transport/gloo/message_waiter.h"

namespace adasum {

// Takes calls to Gloo or MPI through the engine. Each gets a Work that completes by itself, once
// the library's has and the staged tensors are written back.
class LibraryCalls {
 public:
  LibraryCalls(Engine& engine, bool messagesHaveFutures);

  // `post` makes the call, or its parts, on the library.
  WorkPtr collective(Call call, Staging staging, const std::function<std::vector<WorkPtr>()>& post);
  WorkPtr message(Call call, Staging staging, const std::function<WorkPtr()>& post);

  // See MessageWaiter.
  void cancelMessages() { waiter_->cancel(); }
  void join() { waiter_->join(); }

 private:
  Engine& engine_;
  bool messagesHaveFutures_;
  std::shared_ptr<MessageWaiter> waiter_ = std::make_shared<MessageWaiter>();
};

}  // namespace adasum
