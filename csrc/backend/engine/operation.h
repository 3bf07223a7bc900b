#pragma once

#include <condition_variable>

#include "backend/device/fence.h"
#include "backend/device/kept_tensors.h"
#include "backend/engine/errors.h"
#include "backend/engine/interpreter.h"
#include "backend/monitor/flight_recorder.h"
#include "common/clock.h"

namespace adasum {

// What is called.
struct Call {
  c10d::OpType type;
  const char* name;
  c10::Device device = at::kCPU;
  int peer = -1;  // of a send, or of a receive that names one
  int root = -1;

  bool collective() const { return !c10d::isP2POp(type); }
};

// How far one call has come. Tracking it keeps no tensors but those that a stream still needs.
class Operation {
 public:
  // operation.cpp has the transitions.
  enum class State : uint8_t {
    New,        // not yet numbered
    Queued,     // behind earlier calls on the progress thread
    Comparing,  // there, or on the caller's thread: waiting for the other ranks' signatures
    Running,    // all ranks have made the same call
    Posted,     // with the Messenger, which will say when it ends
    OnStream,   // the host's part is done, and the fence decides
    Succeeded,
    Failed,
  };

  // With `usesStream`, its results are final at a fence.
  Operation(const Call& call, bool usesStream, FlightRecorder::Tensors tensors = {})
      : call_(call), usesStream_(usesStream), tensors_(tensors) {}

  const Call& call() const { return call_; }
  bool usesStream() const { return usesStream_; }
  // The number of the group's collectives up to this call.
  uint64_t sequence() const { return sequence_; }
  Clock::time_point started() const { return started_; }
  OperationId id() const;

  // These two once, before any other thread sees it.
  void begin(uint64_t sequence, State state);
  void record(std::shared_ptr<const GroupLabel> group, std::chrono::milliseconds timeout);
  // The first end stays: these do nothing after it.
  void moveTo(State state);
  void fail(Failure failure);
  // Runs `action` at the end, on the thread that brings it about, or now. There is room for one.
  void whenEnded(std::function<void()> action);

  State state() const;
  // Whether it has ended. Asks the device, if that decides.
  bool poll();
  // Null unless it has failed.
  const Failure* failure() const;

  // These return whether it has come that far: to its end, and to the end of the host's part.
  bool blockThread(Clock::time_point deadline = Clock::time_point::max(),
                   InterruptCheck check = interruptWait);
  bool blockUntilOffHost(Clock::time_point deadline, InterruptCheck check);

  // A fence is not reached before it is placed.
  void placeFence(std::shared_ptr<const Fence> fence, std::shared_ptr<KeptTensors> kept);
  // Whatever its state. Asks the device, and keeps this thread on it.
  bool hasReachedFence() const;
  void blockCurrentStream();
  // Once a stream may use its results, a failure comes too late to stop that.
  // A message counts only once it is `awaited`, since its peer may post it after the next step.
  void noteReliedOn(bool awaited = false) {
    if (auto never = kNever; awaited || call_.collective()) {
      reliedOnSince_.compare_exchange_strong(never, Clock::now());
    }
  }
  bool reliedOn() const { return reliedOnSince() != kNever; }
  Clock::time_point reliedOnSince() const { return reliedOnSince_; }

 private:
  void transition(State to, Failure* failure);
  std::shared_ptr<const Fence> fence() const;
  // If they come from that stream, or without one in any case.
  void releaseTensors(std::optional<c10::Stream> waiting);

  Call call_;
  bool usesStream_;
  FlightRecorder::Tensors tensors_;
  uint64_t recorded_ = 0;  // its number there
  uint64_t sequence_ = 0;
  Clock::time_point started_ = Clock::now();

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<State> state_ = State::New;  // written under the lock
  std::atomic<Clock::time_point> reliedOnSince_ = kNever;
  std::unique_ptr<const Failure> failure_;
  std::shared_ptr<const Fence> fence_;
  std::shared_ptr<KeptTensors> kept_;
  std::function<void()> whenEnded_;
};

using OperationPtr = std::shared_ptr<Operation>;

inline bool hasEnded(Operation::State state) {
  return state == Operation::State::Succeeded || state == Operation::State::Failed;
}

}  // namespace adasum
