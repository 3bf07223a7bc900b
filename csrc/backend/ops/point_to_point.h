#pragma once

#include "backend/engine/engine.h"

namespace adasum {

// The user's sends and receives, other than over NCCL. The transport's Messenger moves them.
class PointToPoint {
 public:
  PointToPoint(Engine& engine, std::shared_ptr<Transport> transport)
      : engine_(engine), transport_(std::move(transport)) {}

  WorkPtr post(Call call, const Tensors& tensors, int tag);

  // Fails all unfinished messages, now and later.
  void cancel();
  void join();

 private:
  // Null until the first message.
  std::shared_ptr<Messenger> messenger();
  void postToMessenger(Work& work, TaggedMessage message);
  void matchWithItself(TaggedMessage message);

  Engine& engine_;
  std::shared_ptr<Transport> transport_;

  std::mutex mutex_;
  std::shared_ptr<Messenger> messenger_;
  std::multimap<int, TaggedMessage> toItself_;  // unmatched, by tag
  bool cancelled_ = false;
  // For ends that may take long: those that wait for a device, or for the group's failure.
  SerialQueue finisher_{"adasum-finisher"};
};

}  // namespace adasum
