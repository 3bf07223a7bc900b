#pragma once

#include <c10/core/Event.h>

#include <mutex>

#include "backend/compat.h"

namespace adasum {

c10::Stream currentStream(c10::Device device);
c10::Stream pooledStream(c10::Device device, bool urgent = true);
// For background threads: c10 goes back to a thread's device after each event, and would start a
// context on device 0 if that were still the one.
void stayOn(c10::Device device);

// The point on a device's streams at which an operation's results are final.
class Fence {
 public:
  explicit Fence(c10::Device device) : device_(device), event_(device.type()) {}

  // At the end of `work`, which is NCCL's; or if that is null, at the end of
  // the current stream. A fence is not reached before it is placed.
  void place(WorkPtr work);

  // Throws if NCCL's work has failed.
  bool reached();
  void blockCurrentStream();

 private:
  c10::Device device_;

  std::mutex mutex_;
  WorkPtr work_;
  c10::Event event_;
};

}  // namespace adasum
