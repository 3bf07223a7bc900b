// What went wrong, as a value. Code decides by its fields; messages.h turns it into words.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common/clock.h"

namespace adasum {

struct OperationId {
  std::string_view call;  // a literal
  uint64_t sequence = 0;  // its number among the group's collectives; 0 for a send or receive
  int peer = -1;          // of a send, or of a receive that names one
  bool sends = false;

  bool operator==(const OperationId&) const = default;
};

using RanksByValue = std::map<std::string, std::vector<int>>;

// Who was where, by the ranks' reports of a failure. At most one field is set, and none if there is
// nothing to say.
struct Diagnosis {
  std::vector<int> missing = {};
  std::vector<int> failedElsewhere = {};  // in another group
  RanksByValue differentCalls = {};
  std::optional<int> lastToArrive = {};
};

struct Failure {
  enum class Kind : uint8_t {
    PeerLost,           // `ranks` have died or disconnected
    PeerRefused,        // `ranks` have refused a call that this one has handed to NCCL
    TimedOut,           // after `timeout`, waiting for `ranks` if those are known
    Disconnected,       // this rank has closed its own connections
    Disagreement,       // on the subject in `detail`, of which ranks have these `values`
    EarlierCallFailed,  // `detail` names it
    OtherGroupFailed,   // as `detail` says, and a stream had relied on that call
    Library,            // Gloo, MPI, NCCL, the device or an allocator says `detail`
    Rejected,           // a library found fault with the arguments, and threw `original`
    Interrupted,        // by Ctrl-C, which is `original`
    // What the user did to the group:
    Aborted,
    Destroyed,
    DestroyedUnfinished,
    Replaced,
    NotConfigured,
  };

  Kind kind;
  std::vector<int> ranks = {};
  std::chrono::milliseconds timeout = {};
  std::string detail = {};
  RanksByValue values = {};
  std::exception_ptr original = {};

  // The backend adds these.
  std::optional<OperationId> operation = {};  // in which it happened
  Diagnosis diagnosis = {};
  bool breaksGroup = false;
  bool sizesMayDiffer = false;        // nothing compares those of a send and a receive over NCCL
  std::vector<int> globalRanks = {};  // of the group that it breaks
  // When the program first got its error. The failures that it causes in other groups share this.
  std::shared_ptr<std::atomic<Clock::time_point>> seenAt = {};
};

// A Failure on its way up the stack. Visible, because the MPI module throws it to the backend.
class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  explicit Error(Failure failure);

  const Failure& failure() const { return failure_; }

 private:
  Failure failure_;
};

inline Failure timedOut(std::chrono::milliseconds timeout, std::vector<int> ranks = {}) {
  return {.kind = Failure::Kind::TimedOut, .ranks = std::move(ranks), .timeout = timeout};
}

}  // namespace adasum
