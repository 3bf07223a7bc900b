#pragma once

#include <list>

#include "common/serial_queue.h"
#include "transport/messenger.h"
#include "transport/mpi/communicator.h"

namespace adasum {

// MPI moves nothing unless it is called. So a thread calls it while any message is unfinished.
class MpiMessenger final : public Messenger {
 public:
  explicit MpiMessenger(std::shared_ptr<Communicator> communicator);
  ~MpiMessenger() override { join(); }

  Id post(TaggedMessage message) override;
  void cancel() override { communicator_->breakOff(); }
  void join() override;

 private:
  struct Entry {
    TaggedMessage::Done done;
    int peer;
    Requests requests = {};
    Clock::time_point started = Clock::now();
  };

  void run();
  // Returns whether the message has ended, and hands it to the finisher if so.
  bool poll(Entry& entry);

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
