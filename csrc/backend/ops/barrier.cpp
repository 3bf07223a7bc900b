// The engine has the ranks compare signatures, which none finishes before all have begun. So all
// that is left for the body is to wait for this rank's earlier collectives.
#include "backend/ops/barrier.h"

namespace adasum {
namespace {

// Not for sends and receives: their partners may well come after the barrier.
void waitForEarlierCollectives(GroupState& group, const Operation& barrier,
                               std::thread::id caller) {
  for (const OperationPtr& earlier : group.tracked(/*collectivesOnly=*/true)) {
    if (earlier->sequence() >= barrier.sequence()) {
      continue;
    }
    if (std::this_thread::get_id() != caller) {  // which must keep its device
      stayOn(earlier->call().device);
    }
    const bool ended = earlier->blockThread(Clock::now() + group.timeout(), interruptCall);
    if (!ended || (earlier->failure() != nullptr && (earlier->usesStream() || group.broken()))) {
      throw Error({.kind = Failure::Kind::EarlierCallFailed, .detail = titleOf(earlier->id())});
    }
    group.forget(*earlier);  // on a stream, it may still hold its outputs
  }
}

}  // namespace

WorkPtr submitBarrier(Engine& engine, std::chrono::milliseconds timeout, bool awaited) {
  const auto run = [&engine, caller = std::this_thread::get_id()](const HostBody::Arguments& call) {
    waitForEarlierCollectives(engine.state(), call.operation, caller);
  };
  return engine.submit({.call = {c10d::OpType::BARRIER, "barrier"},
                        .signature = Signature{},
                        .body = HostBody{.run = run, .awaited = awaited},
                        .timeout = timeout});
}

}  // namespace adasum
