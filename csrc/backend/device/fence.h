#pragma once

#include <c10/core/Event.h>

#include "backend/compat.h"
#include "transport/nccl/nccl.h"
#include "transport/streams.h"

namespace adasum {

// A point on a device's streams. It never changes, so threads share it without a lock.
class Fence {
 public:
  // At the end of `work`, which is NCCL's; or if that is null, at the end of the current stream.
  // `nccl` is what the work before it depends on.
  explicit Fence(c10::Device device, std::weak_ptr<Nccl> nccl = {}, WorkPtr work = {});
  ~Fence();
  Fence(const Fence&) = delete;
  Fence& operator=(const Fence&) = delete;

  // Throws if NCCL has failed.
  bool reached() const;
  void blockCurrentStream() const;
  // After blockCurrentStream(), a fence that does not hold NCCL's Work. Null if this holds none.
  std::shared_ptr<const Fence> withoutWork() const;

 private:
  c10::Device device_;
  std::weak_ptr<Nccl> nccl_;
  WorkPtr work_;
  c10::Event event_;
};

}  // namespace adasum
