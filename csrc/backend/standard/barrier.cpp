// A rank waits for its earlier collectives, and then compares signatures, which no rank finishes
// before all have begun.
#include "backend/standard/barrier.h"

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
  }
}

}  // namespace

WorkPtr submitBarrier(Engine& engine, std::chrono::milliseconds timeout, bool awaited) {
  const auto run = [&engine, caller = std::this_thread::get_id()](const HostBody::Arguments& call) {
    waitForEarlierCollectives(engine.state(), call.operation, caller);
    engine.schedule().agree(call.context, call.signature);
  };
  return engine.submit({.call = {c10d::OpType::BARRIER, "barrier"},
                        .signature = Signature{},
                        .body = HostBody{run, /*comparesSignatures=*/true, awaited},
                        .timeout = timeout});
}

}  // namespace adasum
