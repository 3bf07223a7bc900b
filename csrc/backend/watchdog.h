#pragma once

#include <thread>

#include "backend/accelerator.h"
#include "backend/ledger.h"
#include "backend/roll_call.h"
#include "transport/transport.h"

namespace adasum {

// Warns of collectives that stall. Calls on the host end by themselves at the timeout, but nothing
// waits for those on a stream, so it also fails these when time is up or a peer is lost.
class Watchdog {
 public:
  Watchdog(std::shared_ptr<Ledger> ledger, RollCall rollCall, Transport& transport,
           Accelerator accelerator);

 private:
  void run(const std::stop_token& stop);
  void inspect();
  void reportStall(const Operation& oldest);
  void policeStream(Operation& operation);
  int findLostPeer(const Call& call);

  std::shared_ptr<Ledger> ledger_;
  RollCall rollCall_;
  Transport& transport_;
  Accelerator accelerator_;
  uint64_t announced_ = 0;
  uint64_t warned_ = 0;
  Clock::time_point probed_;
  std::jthread thread_;  // last, so that it starts last and is joined first
};

}  // namespace adasum
