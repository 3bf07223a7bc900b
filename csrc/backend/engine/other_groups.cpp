#include "backend/engine/other_groups.h"

#include "backend/engine/group_state.h"
#include "common/helper_thread.h"

namespace adasum::otherGroups {
namespace {

using Operations = std::vector<OperationPtr>;

constexpr std::chrono::milliseconds kPatienceWithDevice{1000};

struct Loss {
  std::weak_ptr<GroupState> group;
  Failure cause;  // for the calls behind it

  bool isUnseen() const {
    const auto state = group.lock();
    return state && !state->closed() && cause.seenAt->load() == kNever;
  }
};

struct Process {
  std::mutex mutex;
  std::vector<std::weak_ptr<GroupState>> groups;
  std::vector<Loss> losses;
};

// Never destroyed, since a group may fail during the exit. A forked child starts anew.
Process& process() {
  static auto* process = new Process;
  [[maybe_unused]] static const int added =
      pthread_atfork(nullptr, nullptr, [] { process = new Process; });
  return *process;
}

Failure causedBy(const Failure& failure) {
  constexpr auto kKind = Failure::Kind::OtherGroupFailed;
  return {.kind = kKind,
          .detail = failure.kind == kKind ? failure.detail : Error(failure).what(),
          .seenAt = failure.seenAt};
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
  std::erase_if(later, [&](const OperationPtr& each) {
    return each->call().device.is_cpu() || hasEnded(each->state()) || each->started() < since ||
           each->started() > cause.seenAt->load();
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

void spread(std::weak_ptr<GroupState> failed, const Failure& failure, const Operations& reliedOn) {
  // The others had ended well, but nobody had looked yet.
  const Operations unfinished = stillOnDevice(reliedOn);
  auto since = kNever;
  for (const OperationPtr& each : reliedOn) {
    if (each->id() == failure.operation || std::ranges::count(unfinished, each) > 0) {
      since = std::min(since, each->reliedOnSince());
    }
  }
  if (since == kNever) {
    return;
  }
  const Failure cause = causedBy(failure);
  std::unique_lock lock(process().mutex);
  std::erase_if(process().losses, [](const Loss& each) { return each.group.expired(); });
  process().losses.push_back({std::move(failed), cause});
  const auto groups = process().groups;
  lock.unlock();
  for (const auto& each : groups) {
    if (const auto group = each.lock()) {
      if (!group->broken()) {
        failCallsSince(since, *group, cause);
      }
      group->waitUntilPeersAreTold();  // it may be failing by itself
    }
  }
}

std::optional<Failure> whyNewCallFails() {
  std::unique_lock lock(process().mutex);
  const std::vector<Loss> losses = process().losses;
  lock.unlock();
  const auto found = std::ranges::find_if(losses, &Loss::isUnseen);
  return found != losses.end() ? std::optional(found->cause) : std::nullopt;
}

}  // namespace adasum::otherGroups
