#pragma once

#include <list>
#include <thread>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "common/clock.h"
#include "common/serial_queue.h"
#include "transport/mpi/communicator.h"

namespace adasum {

class MpiWork final : public c10d::Work {
 public:
  explicit MpiWork(at::Tensor tensor) : tensor_(std::move(tensor)) {}

  int sourceRank() const override { return requests.source; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

  void complete(const std::exception_ptr& error);

  Requests requests;

 private:
  at::Tensor tensor_;  // that the requests use
  c10::intrusive_ptr<c10::ivalue::Future> future_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::NoneType::get());
};

// MPI moves nothing unless it is called. This thread calls it while any work is unfinished.
class Poller {
 public:
  explicit Poller(std::shared_ptr<Communicator> communicator);
  ~Poller();

  c10::intrusive_ptr<c10d::Work> follow(c10::intrusive_ptr<MpiWork> work);

 private:
  struct Entry {
    c10::intrusive_ptr<MpiWork> work;
    Clock::time_point started = Clock::now();
  };

  void run();
  // Returns whether the work has ended, and hands it to the finisher if so.
  bool poll(const Entry& entry);

  std::shared_ptr<Communicator> communicator_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::list<Entry> added_;
  bool stopping_ = false;
  // Ending a call may wait for the group's failure, while other requests need polling.
  SerialQueue finisher_{"adasum-finisher"};
  std::thread thread_;
};

}  // namespace adasum
