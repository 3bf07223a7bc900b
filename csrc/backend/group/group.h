#pragma once

#include "backend/device/devices.h"
#include "backend/group/membership.h"
#include "backend/standard/host_calls.h"
#include "backend/watch/watchdog.h"

namespace adasum {

// All that lives as long as one membership: its connections, threads and memory.
class Group {
 public:
  explicit Group(Membership membership);

  int rank() const { return transport_->rank(); }
  int size() const { return transport_->size(); }
  const std::shared_ptr<GroupState>& state() const { return state_; }
  Engine& engine() { return *engine_; }
  Devices& devices() { return devices_; }
  c10d::Backend& hostCalls() { return *hostCalls_; }
  c10d::Backend& library() { return *library_; }
  Transport::Traits traits() const { return transport_->traits(); }
  const Membership::Split& split() const { return split_; }

  void setTimeout(std::chrono::milliseconds timeout);
  // For a collective that this rank has refused, and its peers may have made. `numbered` if it was
  // part of a batch, which has a number all the same.
  void countRefusal(c10::Device device, bool numbered = false);
  // Waits for collectives and sends.
  void drain(Clock::time_point deadline);
  // Gives unfinished calls and callbacks `grace` to finish, aborts what is left, and ends the
  // threads. Ctrl-C cuts the grace short, and is thrown once the group is closed. Must be called
  // without the GIL, which those threads may need.
  void close(std::chrono::milliseconds grace, Failure::Kind reason);

 private:
  GroupState::OnFailure onFailure(bool namesMissing);
  void disconnect();
  bool hasInterruptedCalls() const;
  void waitUntilQuiet(Clock::time_point deadline);
  void tearDown(std::chrono::milliseconds grace, Failure::Kind reason);

  BackendPtr library_;
  std::shared_ptr<Transport> transport_;
  Membership::Split split_;
  RollCall rollCall_;
  Departures departures_;
  std::shared_ptr<GroupState> state_;
  std::shared_ptr<Engine> engine_;
  Devices devices_;
  PointToPoint messages_;
  c10::intrusive_ptr<HostCalls> hostCalls_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace adasum
