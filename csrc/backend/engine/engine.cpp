#include "backend/engine/engine.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include "backend/tensors/threads.h"
#include "transport/abandon.h"

namespace adasum {
namespace {

constexpr std::chrono::seconds kConnectingProbePeriod{1};

Signature withOrder(Signature own, const Operation& operation, int64_t skipped) {
  const std::array<uint64_t, 4> words{operation.sequence(), static_cast<uint64_t>(skipped),
                                      static_cast<uint64_t>(operation.call().type), own.hash};
  return {hashOf(std::as_bytes(std::span(words))),
          [words, name = operation.call().name, describe = std::move(own.describe)] {
            std::vector<Fact> facts{
                {"how many collectives they have called", std::to_string(words[0])},
                {"the kind of call", c10d::opTypeToString(static_cast<c10d::OpType>(words[2]))},
                {"how many calls just before were refused or empty", std::to_string(words[1])}};
            if (describe) {
              std::ranges::move(describe(), std::back_inserter(facts));
            }
            facts.push_back({"the call", name});
            return facts;
          },
          own.balance};
}

FlightRecorder::Tensors summaryOf(const Task& task) {
  FlightRecorder::Tensors summary;
  const auto count = [&](c10::ArrayRef<at::Tensor> tensors, int64_t& elements) {
    for (const at::Tensor& tensor : tensors) {
      elements += tensor.numel();
    }
    summary.dtype = tensors.empty() ? summary.dtype : tensors[0].scalar_type();
  };
  count(task.inputs, summary.inputElements);
  count(*task.outputs, summary.outputElements);
  return summary;
}

}  // namespace

Engine::Engine(std::shared_ptr<GroupState> state, std::shared_ptr<Transport> transport,
               Schedule schedule, WhyStuck whyStuck, bool warnsOfStraggler)
    : state_(std::move(state)),
      transport_(std::move(transport)),
      schedule_(std::move(schedule)),
      whyStuck_(std::move(whyStuck)),
      lateness_(state_->label(), transport_->rank(), warnsOfStraggler),
      cpu_([this](int64_t count, const std::function<void(Range)>& body) {
        usesThreads_ ? onTorchThreads(count, body) : body({0, count});
      }),
      context_(*transport_, cpu_) {}

WorkPtr Engine::submit(Task task) {
  const InterruptibleScope interruptible;
  const auto* onStream = std::get_if<StreamBody>(&task.body);
  if (orderInDoubt_ && onStream != nullptr && task.call.collective() && !task.signature) {
    compareOrder(task.call);
  }
  const auto operation =
      std::make_shared<Operation>(task.call, onStream != nullptr, summaryOf(task));
  const auto work =
      c10::make_intrusive<Work>(state_, operation, task.inputs, std::move(task.outputs));
  work->setFutureValue(std::move(task.futureValue));
  if (task.timeout == c10d::kUnsetTimeout) {
    task.timeout = state_->timeout();
  }
  if (task.call.collective()) {
    waitForEarlierCallbacks(*operation);
  }
  // Messages match by tag, in any order and from any thread.
  CallScope scope(*state_, /*takeTurn=*/task.call.collective() || operation->usesStream());
  try {
    std::visit([&](auto& body) { start(scope, work, task, body); }, task.body);
  } catch (...) {
    if (operation->state() == Operation::State::New) {
      throw;
    }
    // The peers have been promised this call.
    scope.passTurn();
    const Failure failure = state_->fail(*operation, failureOf(std::current_exception()));
    work->end(failure);
    state_->noteErrorSeen();
    std::rethrow_exception(exceptionFor(operation->id(), failure));
  }
  return work;
}

void Engine::compareOrder(const Call& next) {
  const WorkPtr work = submit({.call = {next.type, "the check after a refused call"},
                               .signature = Signature{},
                               .body = HostBody{.awaited = true}});
  Operation& check = *dynamic_cast<Work&>(*work).operation();
  check.blockThread();
  if (const Failure* failure = check.failure()) {
    // Even a disagreement is final, since the peers' call may be waiting on a stream.
    state_->failAndThrow(check, *failure);
  }
  orderInDoubt_ = false;
}

void Engine::waitForEarlierCallbacks(const Operation& operation) {
  while (!Callbacks::waitForEarlierJobs(kInterruptPeriod)) {
    if (Clock::now() > operation.started() + state_->timeout()) {
      state_->fail(operation, timedOut(state_->timeout()));
    }
    state_->throwIfUnusable();
  }
}

void Engine::start(CallScope& scope, const c10::intrusive_ptr<Work>& work, Task& task,
                   HostBody& body) {
  work->setQueueTimeout(task.timeout);
  Job job = open(work, task, std::move(body));
  if (!task.call.device.is_cpu()) {
    lastThroughHost_ = job.operation;
  }
  // The caller's thread must stay able to take a Ctrl-C.
  if (job.body.awaited && transport_->traits().interruptible && progress_.claim()) {
    scope.passTurn();
    run(job);
    progress_.release();
  } else {
    work->endProfilerEvent();
    progress_.post([this, job = std::move(job)] { run(job); });
  }
}

void Engine::start(CallScope& /*scope*/, const c10::intrusive_ptr<Work>& work, Task& task,
                   StreamBody& body) {
  Operation& operation = *work->operation();
  // That call may have yet to write this one's inputs.
  if (const auto earlier = lastThroughHost_.lock(); earlier && task.call.collective()) {
    earlier->blockThread();
  }
  if (task.signature) {
    // The comparison starts first: if ranks disagree, NCCL may keep this thread waiting while it
    // connects, and only the comparison's failure would release it.
    Job job = open(work, task, {});
    job.arrival.deviceIsIdle = std::move(body.deviceIsIdle);
    progress_.post([this, job = std::move(job)] { run(job); });
  } else if (body.tracked) {
    state_->open(work->operation(), Operation::State::OnStream);
  } else {
    operation.begin(state_->sequence(), Operation::State::OnStream);
  }
  body.enqueue(whileNcclConnects(task, operation.sequence() + (body.tracked ? 0 : 1)));
  work->publishOnStream(body.nccl, std::move(body.kept));  // before a later call is on the stream
}

Nccl::KeepWaiting Engine::whileNcclConnects(const Task& task, uint64_t sequence) {
  // A comparison times out by itself, and can say who is missing.
  const auto timeout = task.signature ? 2 * task.timeout : task.timeout;
  return [this, call = task.call, timeout, sequence, begin = Clock::now(),
          probed = Clock::now()]() mutable {
    interruptCall();
    state_->throwIfUnusable();
    if (Clock::now() - begin > timeout) {
      throw Error(timedOut(timeout));
    }
    if (Clock::now() - probed > kConnectingProbePeriod) {
      probed = Clock::now();
      if (std::optional<Failure> failure = whyStuck_(call, sequence)) {
        throw Error(std::move(*failure));
      }
    }
  };
}

void Engine::start(CallScope& /*scope*/, const c10::intrusive_ptr<Work>& work, Task& /*task*/,
                   MessageBody& body) {
  state_->open(work->operation(), Operation::State::Posted);
  work->beginWaitPhase();
  body.post(work);
}

Engine::Job Engine::open(const c10::intrusive_ptr<Work>& work, Task& task, HostBody body) {
  TORCH_INTERNAL_ASSERT(task.signature);
  state_->open(work->operation(), Operation::State::Queued);
  // A barrier has no data that could be paired wrongly, and leaves the count to the next call.
  const int64_t skipped = task.call.type == c10d::OpType::BARRIER ? 0 : skipped_.exchange(0);
  Lateness::Arrival arrival{task.signature->hash, state_->takeWaited()};
  return {work->operation(),
          work->operation()->usesStream() ? nullptr : work,
          withOrder(std::move(*task.signature), *work->operation(), skipped),
          task.timeout,
          std::move(body),
          at::get_num_threads(),
          std::move(arrival),
          Phases::ofThisThread()};
}

void Engine::takeThreads(int threads) {
  // torch.set_num_threads() does not reach threads that already run.
  if (at::get_num_threads() != threads) {
    at::init_num_threads();
  }
  usesThreads_ = transport_->takeThreads(threads) > 1;
}

void Engine::run(const Job& job) {
  Operation& operation = *job.operation;
  std::optional<Failure> failure;
  Phases phases(operation.call().name, job.profiler);
  try {
    phases.enter("wait");
    operation.moveTo(Operation::State::Comparing);
    if (state_->broken()) {
      throw Error({Failure::Kind::Disconnected});
    }
    stayOn(operation.call().device);
    takeThreads(job.threads);
    transport_->setWaitLimits({job.timeout, interruptCall, /*background=*/!job.body.awaited});
    context_.waits = lateness_.own();
    const auto onAgreement = [&] {
      phases.enter(job.body.run ? "work" : nullptr);
      lateness_.noteAgreement(operation.started(), job.arrival, context_.waits);
      operation.moveTo(Operation::State::Running);
    };
    const std::function<void()> agreed = std::cref(onAgreement);
    if (!job.body.comparesSignatures) {
      schedule_.agree(context_, job.signature);
      agreed();
    }
    if (job.body.run) {
      job.body.run({operation, job.signature, context_, agreed});
    }
  } catch (...) {
    failure = failureOf(std::current_exception());
    failure->operation = operation.id();
    // On a stream, mismatched messages are already on their way.
    if (failure->kind != Failure::Kind::Disagreement || operation.usesStream()) {
      failure = state_->fail(operation, std::move(*failure));
      if (!transport_->traits().releasesOnFailure) {
        abandon(job.body.run);  // with its tensors
      }
    }
  }
  phases.enter(nullptr);
  // A stream's operation has failed with the group, or else now depends on its fence alone.
  job.work ? job.work->end(std::move(failure)) : operation.moveTo(Operation::State::OnStream);
}

WorkPtr Engine::skip(const Call& call) {
  countSkipped();
  return endedWork(state_, call);
}

void Engine::finish(Work& work, const std::function<void()>& conclude) {
  std::optional<Failure> failure;
  try {
    stayOn(work.operation()->call().device);
    conclude();
  } catch (const std::runtime_error&) {
    // Gloo's I/O errors are of this type. Its complaints about arguments are not, and do no harm.
    failure = work.group().fail(*work.operation(), failureOf(std::current_exception()));
  } catch (...) {
    failure = {.kind = Failure::Kind::Rejected, .original = std::current_exception()};
  }
  work.end(std::move(failure));
}

}  // namespace adasum
