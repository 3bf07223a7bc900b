#include "backend/engine/other_groups.h"

#include "backend/engine/group_state.h"
#include "common/helper_thread.h"

namespace adasum::otherGroups {
namespace {

using Operations = std::vector<OperationPtr>;

constexpr std::chrono::milliseconds kPatienceWithDevice{1000};

struct Unseen {
  std::weak_ptr<GroupState> group;
  Failure failure;
};

struct Process {
  std::mutex mutex;
  std::vector<std::weak_ptr<GroupState>> groups;
  std::vector<Unseen> unseen;
  Clock::time_point lastSeen = Clock::time_point::min();
};

Process& process() {
  static auto& process = *new Process;  // never destroyed, since a group may fail during the exit
  return process;
}

bool isOpen(const std::shared_ptr<GroupState>& group) {
  return group && !group->inForkedChild() && !group->closed();
}

Failure causedBy(const Failure& failure) {
  constexpr auto kKind = Failure::Kind::OtherGroupFailed;
  return {.kind = kKind, .detail = failure.kind == kKind ? failure.detail : Error(failure).what()};
}

// On a helper, because the device may not answer before NCCL is aborted. In doubt, all of them.
Operations stillOnDevice(const Operations& operations) {
  const auto left = std::make_shared<Operations>(operations);
  const auto ask = [left] {
    std::erase_if(*left, [](const OperationPtr& each) { return each->hasReachedFence(); });
  };
  try {
    const bool answered =
        !operations.empty() && runOnHelper(ask, kPatienceWithDevice, [] { return false; });
    return answered ? *left : operations;
  } catch (const std::exception&) {
    return operations;
  }
}

void failCallsSince(Clock::time_point since, GroupState& group, const Failure& cause) {
  Operations later = group.tracked();
  std::erase_if(later, [since](const OperationPtr& each) {
    return each->call().device.is_cpu() || each->started() < since || hasEnded(each->state());
  });
  if (const Operations behind = stillOnDevice(later); !behind.empty()) {
    group.failUnlessBroken(*behind.front(), cause);
  }
}

}  // namespace

void add(std::weak_ptr<GroupState> group) {
  const std::scoped_lock lock(process().mutex);
  std::erase_if(process().groups, [](const auto& each) { return each.expired(); });
  process().groups.push_back(std::move(group));
}

void spread(const Loss& loss) {
  // The others had ended well, but nobody had looked yet.
  const Operations unfinished = stillOnDevice(loss.reliedOn);
  auto since = Clock::time_point::max();
  for (const OperationPtr& each : loss.reliedOn) {
    if (each->id() == loss.failure.operation || std::ranges::count(unfinished, each) > 0) {
      since = std::min(since, each->reliedOnSince());
    }
  }
  if (since == Clock::time_point::max()) {
    return;
  }
  const Failure cause = causedBy(loss.failure);
  std::unique_lock lock(process().mutex);
  if (process().lastSeen < loss.failedAt) {
    process().unseen.push_back({loss.group, cause});
  }
  const auto groups = process().groups;
  lock.unlock();
  for (const auto& each : groups) {
    if (const auto group = each.lock(); isOpen(group) && !group->broken()) {
      failCallsSince(since, *group, cause);
    }
  }
}

std::optional<Failure> whyNewCallFails() {
  std::unique_lock lock(process().mutex);
  const std::vector<Unseen> unseen = process().unseen;
  lock.unlock();
  const auto found =
      std::ranges::find_if(unseen, [](const Unseen& each) { return isOpen(each.group.lock()); });
  return found != unseen.end() ? std::optional(found->failure) : std::nullopt;
}

void noteErrorSeen() {
  const std::scoped_lock lock(process().mutex);
  process().unseen.clear();
  process().lastSeen = Clock::now();
}

}  // namespace adasum::otherGroups
