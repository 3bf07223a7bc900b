#pragma once

#include <c10/core/Event.h>

#include <condition_variable>
#include <map>
#include <set>
#include <span>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/nccl/functions.h"

namespace adasum {

// What the Python package makes of torch's NCCL backend.
struct NcclParts {
  c10::intrusive_ptr<c10d::Backend> backend;
  std::function<uintptr_t()> communicator;  // the current device's, or 0 before it has one
  std::vector<uintptr_t> addresses;         // of NcclFunctions; none if torch has NCCL linked in
};

// A group's only way into NCCL, whose communicators are of the blocking kind. Two things follow:
// - They must not be aborted while a thread is inside NCCL.
// - A call that has to connect waits for its peers on the host, and nothing can end that wait.
class Nccl : public std::enable_shared_from_this<Nccl> {
 public:
  // A call may have to connect, unless the same link has served one before. NCCL connects for each
  // algorithm, and picks that by the call, its dtype and its size.
  struct Link {
    c10d::OpType type;
    int peer = -1;         // or root
    bool batched = false;  // torch gives single messages a communicator of their own
    std::string_view name = {};
    at::ScalarType dtype = at::kByte;
    int sizeBits = 0;

    auto operator<=>(const Link&) const = default;
  };
  // Runs now and then during a wait, and throws to end it.
  using KeepWaiting = std::function<void()>;

  explicit Nccl(NcclParts parts);

  // Its calls that reach NCCL belong inside run().
  c10d::Backend& backend() const { return *parts_.backend; }
  const std::optional<NcclFunctions>& functions() const { return functions_; }
  // Null without functions, and before the device's first collective.
  void* communicator(c10::Device device) const;

  // For one thread at a time, with `device` current. A call that may connect runs on a helper
  // thread that may be left behind, so it must own what it uses.
  void run(c10::Device device, std::span<const Link> links, const std::function<void()>& call,
           const KeepWaiting& keepWaiting);

  // False from the moment that an abort is wanted.
  bool open() const;

  // NCCL's kernels spin for ever after a network error, and only asking tells.
  void throwIfFailed(c10::Device device);

  // `kernelsWait` tells whether any are waiting for peers, so that only the abort can end them.
  void abort(const std::function<bool()>& kernelsWait) noexcept;
  // NCCL waits here for the node's other ranks. After `grace` it does so in the background.
  void shutdown(std::chrono::milliseconds grace, const KeepWaiting& keepWaiting);

 private:
  enum class State : uint8_t { Open, Aborting, Ended };
  enum class Thread : uint8_t { Callers, Helper };

  // Returns false once it is no longer open.
  bool enter(Thread thread);
  void leave(Thread thread);
  void callInside(Thread thread, const std::function<void()>& call);
  int& inside(Thread thread) { return thread == Thread::Helper ? helpers_ : callers_; }
  bool empty() const { return callers_ + helpers_ == 0; }
  void abortNow(std::unique_lock<std::mutex>& lock) noexcept;

  NcclParts parts_;
  std::optional<NcclFunctions> functions_;
  std::set<std::pair<c10::DeviceIndex, Link>> connected_;  // run()'s alone

  mutable std::mutex mutex_;
  std::condition_variable left_;
  State state_ = State::Open;
  int callers_ = 0;  // this and the next count the threads inside
  int helpers_ = 0;
  std::shared_ptr<c10::Event> beforeHelper_;  // on the stream of the latest call that had one
  std::map<c10::DeviceIndex, void*> communicators_;
};

}  // namespace adasum
