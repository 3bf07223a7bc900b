#include "common/messages.h"

#include <cmath>
#include <sstream>

namespace adasum {
namespace {

using Kind = Failure::Kind;

// "rank 3", "ranks 0, 1, 4-7". The ranks are in order.
std::string listRanks(const std::vector<int>& ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0; first < ranks.size();) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) {
      ++last;
    }
    text += (first > 0 ? ", " : "") + std::to_string(ranks[first]);
    if (last > first + 1) {
      text += "-" + std::to_string(ranks[last]);
      first = last;
    }
    ++first;
  }
  return text;
}

// "float32 on ranks 0-2; float64 on rank 3"
std::string listValues(const RanksByValue& values) {
  std::string text;
  for (const auto& [value, ranks] : values) {
    text += (text.empty() ? "" : "; ") + value + " on " + listRanks(ranks);
  }
  return text;
}

std::string inSeconds(std::chrono::duration<double> duration) {
  std::ostringstream text;
  text << std::round(10 * duration.count()) / 10 << " s";
  return text.str();
}

std::string causeOf(const Failure& failure) {
  switch (failure.kind) {
    case Kind::PeerLost:
      return listRanks(failure.ranks) + (failure.ranks.size() == 1 ? " has" : " have") +
             " died or disconnected";
    case Kind::PeerRefused:
      return listRanks(failure.ranks) +
             " refused a call that this rank made, or found it empty, so the ranks are out of step";
    case Kind::TimedOut:  // torch's own checks of a backend look for " timeout "
      return "timed out after " + std::to_string(failure.timeout.count()) + " ms" +
             (failure.ranks.empty() ? "" : " waiting for " + listRanks(failure.ranks)) +
             "; raise the timeout if that is too short" +
             (failure.sizesMayDiffer ? ", and check that the send and the receive have one size"
                                     : "");
    case Kind::Disconnected:
      return "this rank has disconnected";
    case Kind::Disagreement:
      return failure.values.empty()
                 ? "ranks disagree on the call; do all run the same version of torch-adasum?"
                 : "ranks disagree on " + failure.detail + ": " + listValues(failure.values);
    case Kind::EarlierCallFailed:
      return "the earlier " + failure.detail + " did not complete";
    case Kind::OtherGroupFailed:
      return "it may have read the undefined result of another group's call (" + failure.detail +
             ")";
    case Kind::Library:
    case Kind::Rejected:
      return failure.detail;
    case Kind::Interrupted:
      return "it was interrupted";
    case Kind::Aborted:
      return "it was aborted";
    case Kind::Destroyed:
      return "it was destroyed";
    case Kind::DestroyedUnfinished:
      return "it was destroyed with calls unfinished";
    case Kind::Replaced:
      return "its members were replaced";
    case Kind::NotConfigured:
      return "it was made with enable_reconfigure=True, and has no members until it is "
             "reconfigured";
  }
  return "";
}

std::string sentenceOn(const Diagnosis& diagnosis) {
  if (!diagnosis.missing.empty()) {
    return "Missing: " + listRanks(diagnosis.missing) + " (did not arrive, or died). ";
  }
  if (!diagnosis.failedElsewhere.empty()) {
    return "A call of another group has failed on " + listRanks(diagnosis.failedElsewhere) + ". ";
  }
  if (!diagnosis.differentCalls.empty()) {
    return "Ranks were in different calls: " + listValues(diagnosis.differentCalls) + ". ";
  }
  if (diagnosis.lastToArrive) {
    return "The last to arrive was " + listRanks({*diagnosis.lastToArrive}) + ". ";
  }
  return "";
}

std::string noteOnRanks(const std::vector<int>& globalRanks) {
  std::string list;
  bool differs = false;
  for (int rank = 0; rank < std::ssize(globalRanks); ++rank) {
    list += (rank > 0 ? ", " : "") + std::to_string(globalRanks[rank]);
    differs = differs || globalRanks[rank] != rank;
  }
  return differs ? ". Ranks are counted in this group, whose global ranks are " + list : "";
}

std::string accountOf(const Failure& failure) {
  if (!failure.operation) {
    return causeOf(failure);
  }
  const std::string title = titleOf(*failure.operation);
  if (failure.kind == Kind::Interrupted) {
    return title + " was interrupted";
  }
  return failure.breaksGroup ? title + " failed. " + sentenceOn(failure.diagnosis) +
                                   "Cause: " + causeOf(failure) + noteOnRanks(failure.globalRanks)
                             : title + ": " + causeOf(failure);
}

}  // namespace

Error::Error(Failure failure)
    : std::runtime_error(accountOf(failure)), failure_(std::move(failure)) {}

std::string titleOf(const OperationId& operation) {
  std::string title(operation.call);
  if (operation.sequence > 0) {
    return title + " #" + std::to_string(operation.sequence);
  }
  if (operation.peer >= 0) {
    title += (operation.sends ? " to " : " from ") + listRanks({operation.peer});
  }
  return title;
}

std::string failureMessage(const OperationId& operation, const Failure& failure) {
  const bool own = failure.operation == operation;
  return "adasum: " + (own ? "" : titleOf(operation) + " failed: ") + accountOf(failure);
}

std::string refusalMessage(const Failure& failure) {
  return "adasum: this group can no longer be used: " + accountOf(failure);
}

std::string forkedMessage() {
  return "adasum: a forked child, such as a DataLoader's worker, cannot use its parent's group";
}

std::string noThreadMessage(std::string_view thread, const std::string& cause) {
  return "could not start the thread " + std::string(thread) + " (" + cause +
         "). The process has no address space left for its stack, or may have no more threads. "
         "Free memory, or raise ulimit -v, ulimit -u or the container's limit on processes.";
}

std::string waitExpiredMessage(const OperationId& operation, std::chrono::milliseconds given) {
  return "adasum: " + titleOf(operation) + " did not finish within the " +
         std::to_string(given.count()) +
         " ms given to wait(). It goes on, and you may wait for it again.";
}

std::string stragglerMessage(int globalRank, double waited, double elapsed) {
  using Seconds = std::chrono::duration<double>;
  return "adasum: " + listRanks({globalRank}) +
         " is late again and again. The other ranks waited for it alone for " +
         inSeconds(Seconds(waited)) + " of the last " + inSeconds(Seconds(elapsed)) +
         ". Look at its data loading, and at what else runs on its host.";
}

std::string stallMessage(const Stall& stall) {
  const std::string who = !stall.missing           ? ""
                          : stall.missing->empty() ? "All ranks have made the call. "
                                                   : "Missing: " + listRanks(*stall.missing) + ". ";
  return "adasum: " + listRanks({stall.rank}) + " has waited " + inSeconds(stall.waited) + " in " +
         titleOf(stall.operation) + ". " + who + "The group's timeout is " +
         inSeconds(stall.timeout) + ".";
}

}  // namespace adasum
