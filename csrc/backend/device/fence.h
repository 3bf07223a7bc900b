#pragma once

#include <c10/core/Event.h>

#include "backend/compat.h"
#include "backend/device/streams.h"

namespace adasum {

// A point on a device's streams. It never changes, so threads share it without a lock.
class Fence {
 public:
  // At the end of `work`, which is NCCL's; or if that is null, at the end of the current stream.
  explicit Fence(c10::Device device, WorkPtr work = {});

  bool followsNccl() const { return work_.defined(); }
  // Throws if NCCL's work has failed.
  bool reached() const;
  void blockCurrentStream() const;

 private:
  c10::Device device_;
  WorkPtr work_;
  c10::Event event_;
};

}  // namespace adasum
