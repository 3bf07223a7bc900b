#pragma once

#include <map>

#include "backend/accelerator.h"
#include "backend/request.h"
#include "backend/settings.h"
#include "backend/work.h"
#include "kernels/cpu/cpu_device.h"
#include "transport/thread_pool.h"

namespace adasum {

// Runs a group's Adasum and grouped calls, in the order that they were made. Whatever blocks on the
// host runs on one progress thread; whatever only queues work on a stream runs on the caller's.
class Reducer {
 public:
  Reducer(std::shared_ptr<Ledger> ledger, std::shared_ptr<Transport> transport,
          const Settings& settings, Accelerator accelerator);
  ~Reducer();

  // `nccl` is null where the host's transport carries the payload. A call that is `awaited` at once
  // may run on the caller's thread.
  WorkPtr submit(const Call& call, Request request, std::chrono::milliseconds timeout,
                 const BackendPtr& nccl, bool awaited);
  // Must follow submit(), once the caller holds no lock. May run the call.
  void proceed(bool awaited);

  void join() { progress_.join(); }
  // Not while calls are in flight.
  int64_t scratchBytes() const;

 private:
  struct Lane;

  Lane& laneFor(c10::Device device, const BackendPtr& nccl);
  WorkPtr onHost(const Call& call, Request request, std::chrono::milliseconds timeout,
                 bool awaited);
  WorkPtr staged(const Call& call, Request request, std::chrono::milliseconds timeout);
  WorkPtr onStream(const Call& call, const Request& request, std::chrono::milliseconds timeout,
                   const BackendPtr& nccl);
  void enqueue(const Request& request, Lane& lane);
  // Wraps `body` to complete `work`, whatever happens.
  std::function<void()> taskFor(const c10::intrusive_ptr<Work>& work,
                                std::chrono::milliseconds timeout, std::function<void()> body);

  std::shared_ptr<Ledger> ledger_;
  std::shared_ptr<Transport> transport_;
  Schedule schedule_;
  Accelerator accelerator_;
  CpuDevice cpu_;
  Context host_;
  std::map<c10::DeviceIndex, std::unique_ptr<Lane>> lanes_;
  ThreadPool progress_{"adasum-progress", 1};  // last, so that it is joined first
};

}  // namespace adasum
