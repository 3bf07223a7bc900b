#pragma once

#include <c10/core/Event.h>

#include <mutex>

#include "backend/compat.h"

namespace adasum {

c10::Stream currentStream(c10::Device device);
c10::Stream pooledStream(c10::Device device);

// The point on a device's streams at which an operation's results are final.
class Fence {
 public:
  Fence(c10::Device device, BackendPtr native);

  // At the end of `work`, which belongs to the native backend; or if that is null, at the end of
  // the current stream. A fence is not reached before it is placed.
  void place(WorkPtr work);

  bool reached();
  // Once reached: an aborted communicator lets its streams run on, over unfinished data.
  bool sound() const;
  void blockCurrentStream();

 private:
  c10::Device device_;
  BackendPtr native_;
  std::mutex mutex_;
  WorkPtr work_;
  c10::Event event_;
};

}  // namespace adasum
