// How the calls in host_collectives.cpp, and the barrier, come to their end.
#include <c10/util/ScopeExit.h>

#include "backend/host_collectives.h"
#include "backend/stand_ins.h"

namespace adasum {

HostCollectives::HostCollectives(std::shared_ptr<Ledger> ledger, BackendPtr native,
                                 bool movesDeviceMemory)
    : c10d::Backend(native->getRank(), native->getSize()),
      ledger_(std::move(ledger)),
      native_(std::move(native)),
      movesDeviceMemory_(movesDeviceMemory) {}

void HostCollectives::settle(Work& work, const StandIns& standIns, std::exception_ptr error) {
  try {
    stayOn(standIns.device());
    if (error) {
      std::rethrow_exception(error);
    }
    standIns.writeBack();
  } catch (const std::runtime_error& lost) {
    // Gloo's I/O errors are of this type. Its complaints about arguments are not, and do no harm.
    error = ledger_->fail(*work.operation(), lost.what());
  } catch (...) {
    error = std::current_exception();
  }
  work.complete(error);
}

WorkPtr HostCollectives::follow(Call call, StandIns standIns, const std::vector<WorkPtr>& natives) {
  call.device = standIns.device();
  struct State {
    c10::intrusive_ptr<Work> work;
    StandIns standIns;
    std::mutex mutex;
    size_t running;
    std::exception_ptr error;
  };
  auto work = c10::make_intrusive<Work>(ledger_, ledger_->open(call), standIns.inputs(),
                                        standIns.outputs());
  const std::shared_ptr<State> state(new State{work, std::move(standIns), {}, natives.size(), {}});
  if (natives.empty()) {
    work->complete();
  }
  // On Gloo's own thread, so that a waiter is woken no later than it would be by Gloo.
  for (const WorkPtr& native : natives) {
    native->getFuture()->addCallback([this, state](c10::ivalue::Future& future) {
      std::unique_lock lock(state->mutex);
      state->error = state->error ? state->error : future.exception_ptr();
      if (--state->running == 0) {
        lock.unlock();
        settle(*state->work, state->standIns, state->error);
      }
    });
  }
  return work;
}

void HostCollectives::cancelOpenReceives() {
  const std::scoped_lock lock(mutex_);
  std::ranges::for_each(openReceives_, &c10d::Work::abort);
}

void HostCollectives::awaitOpenReceive(c10d::Work& native) {
  std::unique_lock lock(mutex_);
  openReceives_.insert(&native);
  lock.unlock();
  const auto forget = c10::make_scope_exit([&] {
    lock.lock();
    openReceives_.erase(&native);
  });
  if (ledger_->broken() || !native.wait(kCentury)) {
    throw std::runtime_error("the receive was cancelled");
  }
}

WorkPtr HostCollectives::followMessage(Call call, StandIns standIns,
                                       const std::function<WorkPtr()>& post) {
  call.device = standIns.device();
  WorkPtr native;
  try {
    native = post();
  } catch (const std::runtime_error& lost) {
    std::rethrow_exception(ledger_->fail(Operation(call, 0, nullptr), lost.what()));
  }
  auto work = c10::make_intrusive<Work>(
      ledger_, ledger_->open(call), standIns.inputs(),
      call.type == c10d::OpType::SEND ? standIns.inputs() : standIns.outputs());
  waiters_.submit([this, work, native, standIns = std::move(standIns)] {
    std::exception_ptr error;
    try {
      if (work->retrieveOpType() == c10d::OpType::RECVANYSOURCE) {
        awaitOpenReceive(*native);
        work->setSourceRank(native->sourceRank());
      } else {
        native->wait(kCentury);  // Work::wait() keeps the group's timeout
      }
    } catch (...) {
      error = std::current_exception();
    }
    settle(*work, standIns, error);
  });
  return work;
}

WorkPtr HostCollectives::barrier(const c10d::BarrierOptions& options) {
  // Not sends and receives: their partners may well come after the barrier.
  std::vector<OperationPtr> earlier = ledger_->pending();
  std::erase_if(earlier, [](const OperationPtr& each) { return !each->call().collective(); });

  const Call call{c10d::OpType::BARRIER, "barrier"};
  const WorkPtr native = native_->barrier({.timeout = options.timeout});
  if (earlier.empty()) {
    return follow(call, StandIns(), {native});
  }
  auto work = c10::make_intrusive<Work>(ledger_, ledger_->open(call), Tensors{}, Tensors{});
  waiters_.submit([this, work, native, earlier = std::move(earlier)] {
    const FuturePtr arrived = native->getFuture();
    arrived->wait();
    std::exception_ptr error = arrived->exception_ptr();
    for (size_t i = 0; !error && i < earlier.size(); ++i) {
      stayOn(earlier[i]->call().device);
      if (!earlier[i]->blockThread(Clock::now() + ledger_->timeout()) ||
          (earlier[i]->error() && (earlier[i]->onStream() || ledger_->broken()))) {
        error = std::make_exception_ptr(
            std::runtime_error("the earlier " + earlier[i]->title() + " did not complete"));
      }
    }
    settle(*work, StandIns(), error);
  });
  return work;
}

}  // namespace adasum
