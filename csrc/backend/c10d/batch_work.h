#pragma once

#include "backend/compat.h"

namespace adasum {

// One Work for the calls made inside a coalescing manager.
class BatchWork final : public c10d::Work {
 public:
  explicit BatchWork(std::vector<WorkPtr> parts);

  bool isCompleted() override;
  bool isSuccess() const override;
  std::exception_ptr exception() const override;
  Tensors result() override;
  void synchronize() override;
  bool wait(std::chrono::milliseconds timeout) override;
  void blockCurrentStream() override;
  FuturePtr getFuture() override;

 private:
  std::vector<WorkPtr> parts_;
};

}  // namespace adasum
