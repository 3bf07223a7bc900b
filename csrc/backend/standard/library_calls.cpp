#include "backend/standard/library_calls.h"

namespace adasum {
namespace {

// What a library's threads keep of a call.
struct InFlight {
  InFlight(c10::intrusive_ptr<Work> work, Staging staging, size_t parts)
      : work(std::move(work)), staging(std::move(staging)), unfinished(parts), errors(parts) {}

  c10::intrusive_ptr<Work> work;
  Staging staging;
  std::atomic<size_t> unfinished;
  std::vector<std::exception_ptr> errors;

  void partEnded(size_t part, const std::exception_ptr& error) {
    errors[part] = error;
    if (--unfinished > 0) {
      return;
    }
    Engine::finish(*work, [&] {
      for (const std::exception_ptr& each : errors) {
        if (each) {
          std::rethrow_exception(each);
        }
      }
      staging.writeBack();
    });
  }
};

}  // namespace

LibraryCalls::LibraryCalls(Engine& engine, bool messagesHaveFutures)
    : engine_(engine), messagesHaveFutures_(messagesHaveFutures) {}

WorkPtr LibraryCalls::collective(Call call, Staging staging,
                                 const std::function<std::vector<WorkPtr>()>& post) {
  call.device = staging.device();
  const Tensors inputs = staging.inputs();
  std::vector<WorkPtr> parts;
  const auto follow = [&](const c10::intrusive_ptr<Work>& work) {
    // This thread counts as a part, so that a call with none ends too.
    const auto inFlight = std::make_shared<InFlight>(work, std::move(staging), parts.size() + 1);
    // On Gloo's own thread, so that a waiter is woken no later than it would be by Gloo.
    for (size_t i = 0; i < parts.size(); ++i) {
      parts[i]->getFuture()->addCallback([inFlight, i](c10::ivalue::Future& future) {
        inFlight->partEnded(i, future.exception_ptr());
      });
    }
    inFlight->partEnded(parts.size(), nullptr);
  };
  return engine_.submit({.call = call,
                         .inputs = inputs,
                         .outputs = staging.outputs(),
                         .body = LibraryBody{[&] { parts = post(); }, follow}});
}

WorkPtr LibraryCalls::message(Call call, Staging staging, const std::function<WorkPtr()>& post) {
  call.device = staging.device();
  const Tensors tensors = staging.inputs();
  WorkPtr posted;
  const auto follow = [&](const c10::intrusive_ptr<Work>& work) {
    const auto inFlight = std::make_shared<InFlight>(work, std::move(staging), 1);
    // Whoever calls this keeps the library's Work alive.
    const auto ended = [inFlight, &library = *posted](const std::exception_ptr& error) {
      if (!error && inFlight->work->retrieveOpType() == c10d::OpType::RECVANYSOURCE) {
        inFlight->work->setSourceRank(library.sourceRank());
      }
      inFlight->partEnded(0, error);
    };
    if (messagesHaveFutures_) {
      posted->getFuture()->addCallback(
          [ended](c10::ivalue::Future& future) { ended(future.exception_ptr()); });
    } else {
      work->setWaitListener([waiter = waiter_, id = waiter_->add(posted, ended)](bool waiting) {
        waiter->setAwaited(id, waiting);
      });
    }
  };
  return engine_.submit({.call = call,
                         .inputs = tensors,
                         .outputs = tensors,
                         .body = LibraryBody{[&] { posted = post(); }, follow}});
}

}  // namespace adasum
