#include "transport/nccl/nccl.h"

#include <ATen/ThreadLocalState.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <cstring>

#include "common/clock.h"
#include "common/failure.h"
#include "common/helper_thread.h"
#include "transport/streams.h"

namespace adasum {
namespace {

constexpr std::chrono::milliseconds kCheckPeriod{100};
// A thread that stays inside for longer is waiting for something that only the abort can end, such
// as room in a launch queue behind a stuck kernel.
constexpr std::chrono::seconds kLongestStay{5};

bool isReached(const c10::Event& event) noexcept {
  try {
    const c10::DeviceGuard guard(event.device());
    return event.query();
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

Nccl::Nccl(NcclParts parts) : parts_(std::move(parts)) {
  if (std::span(parts_.addresses).size_bytes() == sizeof(NcclFunctions)) {
    std::memcpy(&functions_.emplace(), parts_.addresses.data(), sizeof(NcclFunctions));
  }
}

void* Nccl::communicator(c10::Device device) const {
  const std::scoped_lock lock(mutex_);
  const auto found = communicators_.find(device.index());
  return found != communicators_.end() ? found->second : nullptr;
}

bool Nccl::open() const {
  const std::scoped_lock lock(mutex_);
  return state_ == State::Open;
}

bool Nccl::enter(Thread thread) {
  const std::scoped_lock lock(mutex_);
  if (state_ == State::Open) {
    ++inside(thread);
  }
  return state_ == State::Open;
}

void Nccl::leave(Thread thread) {
  std::unique_lock lock(mutex_);
  --inside(thread);
  left_.notify_all();
  if (state_ == State::Aborting && empty()) {
    abortNow(lock);
  }
}

void Nccl::callInside(Thread thread, const std::function<void()>& call) {
  if (!enter(thread)) {
    throw Error({Failure::Kind::Disconnected});
  }
  const auto stay = c10::make_scope_exit([&] { leave(thread); });
  call();
}

void Nccl::run(c10::Device device, std::span<const Link> links, const std::function<void()>& call,
               const KeepWaiting& keepWaiting) {
  const auto connected = [&](const Link& link) {
    return connected_.contains({device.index(), link});
  };
  if (std::ranges::all_of(links, connected)) {
    callInside(Thread::Callers, call);
    return;
  }
  auto before = std::make_shared<c10::Event>(device.type());
  before->record(currentStream(device));
  std::unique_lock lock(mutex_);
  beforeHelper_.swap(before);
  lock.unlock();
  const auto connecting = [self = shared_from_this(), call, stream = currentStream(device),
                           modes = at::ThreadLocalState()] {
    const at::ThreadLocalStateGuard sameModes(modes);
    stayOn(stream);
    self->callInside(Thread::Helper, call);
  };
  runOnHelper(connecting, kCheckPeriod, [&] {
    keepWaiting();
    return true;
  });
  for (const Link& link : links) {
    connected_.emplace(device.index(), link);
  }
  if (functions_ && communicator(device) == nullptr) {
    uintptr_t started = 0;
    callInside(Thread::Callers, [&] { started = parts_.communicator(); });
    lock.lock();
    communicators_[device.index()] = reinterpret_cast<void*>(started);  // NOLINT(performance-*)
  }
}

void Nccl::throwIfFailed(c10::Device device) {
  void* started = communicator(device);
  if (const auto functions = functions_;
      functions && started != nullptr && enter(Thread::Callers)) {
    const auto stay = c10::make_scope_exit([&] { leave(Thread::Callers); });
    functions->inProgress(started);
  }
}

void Nccl::abort(const std::function<bool()>& kernelsWait) noexcept {
  std::unique_lock lock(mutex_);
  if (state_ == State::Open) {
    state_ = State::Aborting;
  }
  const auto before = helpers_ > 0 ? beforeHelper_ : nullptr;
  lock.unlock();
  const bool urgent = before && (kernelsWait() || !isReached(*before));
  lock.lock();
  // The last thread to leave aborts. A helper may never leave, which by itself harms nobody.
  const auto settled = [&] {
    return state_ != State::Aborting || empty() || (callers_ == 0 && !urgent);
  };
  if ((!left_.wait_for(lock, kLongestStay, settled) || empty()) && state_ == State::Aborting) {
    abortNow(lock);
  }
}

void Nccl::abortNow(std::unique_lock<std::mutex>& lock) noexcept {
  state_ = State::Ended;
  lock.unlock();
  try {
    backend().abort();
  } catch (const std::exception& error) {
    LOG(ERROR) << "adasum: while aborting NCCL: " << error.what();
  }
}

void Nccl::shutdown(std::chrono::milliseconds grace, const KeepWaiting& keepWaiting) {
  if (std::unique_lock lock(mutex_); state_ == State::Open) {
    state_ = State::Ended;
    left_.wait(lock, [&] { return empty(); });
  } else {
    return;
  }
  runOnHelper([backend = parts_.backend] { backend->shutdown(); }, kCheckPeriod,
              [&, deadline = Clock::now() + grace] {
                keepWaiting();
                return Clock::now() < deadline;
              });
}

}  // namespace adasum
