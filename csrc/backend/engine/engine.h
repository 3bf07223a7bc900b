#pragma once

#include "backend/engine/task.h"
#include "backend/trace/lateness.h"
#include "backend/trace/phases.h"
#include "common/serial_queue.h"
#include "kernels/cpu/cpu_device.h"

namespace adasum {

// The one door for a group's calls. It orders and numbers them, has the ranks compare them, runs
// their bodies, and turns what these throw into failures.
class Engine {
 public:
  // See Departures.
  using FindLost = std::function<int(const Call&, uint64_t sequence)>;

  Engine(std::shared_ptr<GroupState> state, std::shared_ptr<Transport> transport, Schedule schedule,
         FindLost findLost, bool warnsOfStraggler);

  GroupState& state() const { return *state_; }
  int size() const { return transport_->size(); }
  const Schedule& schedule() const { return schedule_; }
  const Lateness& lateness() const { return lateness_; }

  WorkPtr submit(Task task);

  // For a call that should have had a signature, but was refused or empty on this rank. If it was
  // not on the others, the next call would otherwise be paired with it.
  void countSkipped() { ++skipped_; }
  // Counts an empty call, and returns its Work.
  WorkPtr skip(const Call& call);

  // Ends a LibraryBody's call, from any thread. `conclude` throws the library's error, or makes the
  // outputs final.
  static void finish(Work& work, const std::function<void()>& conclude);

  // Not while calls are in flight.
  int64_t scratchBytes() const { return context_.scratchBytes(); }
  // Once no call can come any more.
  void join() { progress_.join(); }

 private:
  using Visit = GroupState::Visit;

  // What the progress thread needs of a task.
  struct Job {
    OperationPtr operation;
    c10::intrusive_ptr<Work> work;  // null on a stream, whose tensors it need not keep
    Signature signature;
    std::chrono::milliseconds timeout;
    HostBody body;
    int threads;  // the caller's
    Lateness::Arrival arrival;
    Phases::Profiler profiler;
  };

  void waitForEarlierCallbacks(const Operation& operation);
  void start(Visit& visit, const c10::intrusive_ptr<Work>& work, Task& task, HostBody& body);
  void start(Visit& visit, const c10::intrusive_ptr<Work>& work, Task& task, StreamBody& body);
  void start(Visit& visit, const c10::intrusive_ptr<Work>& work, Task& task, LibraryBody& body);
  Nccl::KeepWaiting whileNcclConnects(const Task& task);
  Job open(const c10::intrusive_ptr<Work>& work, Task& task, HostBody body);
  void run(const Job& job);
  void takeThreads(int threads);

  std::shared_ptr<GroupState> state_;
  std::shared_ptr<Transport> transport_;
  Schedule schedule_;
  FindLost findLost_;
  Lateness lateness_;
  bool usesThreads_ = true;  // in the running call
  CpuDevice cpu_;
  Context context_;
  std::atomic<int64_t> skipped_ = 0;
  SerialQueue progress_{"adasum-progress"};  // last, so that it is joined first
};

}  // namespace adasum
