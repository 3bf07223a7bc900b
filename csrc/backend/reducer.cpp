#include "backend/reducer.h"

#include <ATen/Parallel.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/stable/c/shim.h>

#include "transport/abandon.h"
#include "transport/nccl_transport.h"
#include "transport/staged_transport.h"

namespace adasum {
namespace {

// Torch's own threads, through the entry point that needs no OpenMP at build time.
void onTorchThreads(int64_t count, const std::function<void(Range)>& body) {
  const auto piece = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<const std::function<void(Range)>*>(context))({begin, end});
  };
  auto* context = const_cast<std::function<void(Range)>*>(&body);
  TORCH_CHECK(torch_parallel_for(0, count, 2, piece, context) == AOTI_TORCH_SUCCESS,
              "a CPU kernel failed");
}

// Carries a KeyboardInterrupt past the handlers for failures.
struct Interruption {
  std::exception_ptr error;
};

void interruptIfAsked() {
  try {
    checkForInterrupt();
  } catch (...) {
    throw Interruption{std::current_exception()};  // NOLINT(bugprone-std-exception-baseclass)
  }
}

std::shared_ptr<c10::Event> eventOnCurrentStream(c10::Device device) {
  auto event = std::make_shared<c10::Event>(device.type());
  event->record(currentStream(device));
  return event;
}

}  // namespace

// One device's side stream, and the kernels and scratch memory that live on it.
struct Reducer::Lane {
  c10::Stream stream;
  std::unique_ptr<Transport> transport;
  std::unique_ptr<Device> kernels;
  Context context{*transport, *kernels};
};

Reducer::Reducer(std::shared_ptr<Ledger> ledger, std::shared_ptr<Transport> transport,
                 const Settings& settings, Accelerator accelerator)
    : ledger_(std::move(ledger)),
      transport_(std::move(transport)),
      schedule_(settings.algorithm, transport_->rank(), settings.nodeOfRank),
      accelerator_(std::move(accelerator)),
      cpu_(onTorchThreads),
      host_(*transport_, cpu_) {}

Reducer::~Reducer() = default;

int64_t Reducer::scratchBytes() const {
  int64_t bytes = host_.scratchBytes();
  for (const auto& [device, lane] : lanes_) {
    bytes += lane->context.scratchBytes();
  }
  return bytes;
}

WorkPtr Reducer::submit(const Call& call, Request request, std::chrono::milliseconds timeout,
                        const BackendPtr& nccl, bool awaited) {
  if (call.device.is_cpu()) {
    return onHost(call, std::move(request), timeout, awaited);
  }
  const c10::DeviceGuard guard(call.device);
  TORCH_CHECK(!accelerator_.capturing(),
              "adasum: Adasum and grouped calls cannot be captured in a CUDA graph");
  return nccl ? onStream(call, request, timeout, nccl) : staged(call, std::move(request), timeout);
}

void Reducer::proceed(bool awaited) {
  if (awaited && transport_->traits().interruptible) {
    progress_.runOrWake();
  }
  // A future's callback may go on to wait on the new future, on the very thread that has to
  // complete it. Other threads for callbacks would let ranks make their calls in different orders.
  while (ThreadPool::runNextIfInside()) {
  }
}

Reducer::Lane& Reducer::laneFor(c10::Device device, const BackendPtr& nccl) {
  std::unique_ptr<Lane>& lane = lanes_[device.index()];
  if (!lane) {
    std::unique_ptr<Transport> transport;
    if (nccl) {
      transport = std::make_unique<NcclTransport>(nccl, device);
    } else {
      transport = std::make_unique<StagedTransport>(*transport_, device);
    }
    // Urgent, so that short kernels between messages do not queue behind the backward pass.
    lane.reset(
        new Lane{pooledStream(device), std::move(transport), accelerator_.makeKernels(device)});
  }
  return *lane;
}

std::function<void()> Reducer::taskFor(const c10::intrusive_ptr<Work>& work,
                                       std::chrono::milliseconds timeout,
                                       std::function<void()> body) {
  return [this, work, timeout, body = std::move(body)] {
    const Operation& operation = *work->operation();
    std::exception_ptr error;
    try {
      ledger_->throwIfBroken();
      transport_->setPatience({timeout, interruptIfAsked});
      body();
    } catch (const Disagreement& disagreement) {
      error = backendError(operation.title() + ": " + disagreement.what());
    } catch (const Interruption& interruption) {
      ledger_->abort(operation.title() + " was interrupted");
      error = interruption.error;
    } catch (const std::exception& failure) {
      error = ledger_->fail(operation, causeOf(failure));
    }
    if (error && ledger_->broken() && !transport_->traits().releasesOnFailure) {
      abandon(body);  // with its tensors
    }
    work->complete(error);
  };
}

WorkPtr Reducer::onHost(const Call& call, Request request, std::chrono::milliseconds timeout,
                        bool awaited) {
  auto work =
      c10::make_intrusive<Work>(ledger_, ledger_->open(call), request.tensors(), request.tensors());
  Signature signature = request.signature(work->getSequencenumber());
  auto task = taskFor(work, timeout,
                      [this, request = std::move(request), signature = std::move(signature),
                       threads = at::get_num_threads()] {
                        // torch.set_num_threads() does not reach threads that already run.
                        if (at::get_num_threads() != threads) {
                          at::init_num_threads();
                        }
                        request.run(host_, [&](std::span<const Payload> payloads) {
                          schedule_.agreeAndReduce(host_, signature, payloads, request.reduction());
                        });
                      });
  // The caller's thread must stay able to take a Ctrl-C.
  awaited && transport_->traits().interruptible ? progress_.defer(std::move(task))
                                                : progress_.submit(std::move(task));
  return work;
}

void Reducer::enqueue(const Request& request, Lane& lane) {
  request.run(lane.context, [&](std::span<const Payload> payloads) {
    for (const Payload& payload : payloads) {
      schedule_.reduce(lane.context, payload, request.reduction());
    }
  });
}

WorkPtr Reducer::staged(const Call& call, Request request, std::chrono::milliseconds timeout) {
  Lane& lane = laneFor(call.device, {});
  auto ready = eventOnCurrentStream(call.device);
  auto work =
      c10::make_intrusive<Work>(ledger_, ledger_->open(call), request.tensors(), request.tensors());
  Signature signature = request.signature(work->getSequencenumber());
  progress_.submit(taskFor(work, timeout,
                           [this, &lane, ready = std::move(ready), request = std::move(request),
                            signature = std::move(signature)] {
                             stayOn(lane.stream.device());
                             schedule_.agree(host_, signature);
                             const c10::StreamGuard guard(lane.stream);
                             ready->block(lane.stream);
                             enqueue(request, lane);
                             lane.stream.synchronize();
                           }));
  return work;
}

WorkPtr Reducer::onStream(const Call& call, const Request& request,
                          std::chrono::milliseconds timeout, const BackendPtr& nccl) {
  const bool first = !lanes_.contains(call.device.index());
  Lane& lane = laneFor(call.device, nccl);
  const auto ready = eventOnCurrentStream(call.device);
  const c10::StreamGuard guard(lane.stream);
  ready->block(lane.stream);

  // The check starts before the payload is queued: if ranks disagree, NCCL may block this thread
  // while it connects, and only the check's abort would release it.
  const OperationPtr operation = ledger_->open(call, std::make_unique<Fence>(call.device));
  const auto checked = std::make_shared<std::promise<void>>();
  progress_.submit(
      [this, operation, checked, timeout, signature = request.signature(operation->sequence())] {
        try {
          stayOn(operation->call().device);
          ledger_->throwIfBroken();
          transport_->setPatience({timeout});
          schedule_.agree(host_, signature);
          operation->finish();
        } catch (const std::exception& failure) {
          // Mismatched messages are already on their way, so even a disagreement breaks the group.
          operation->finish(ledger_->fail(*operation, causeOf(failure)));
        }
        checked->set_value();
      });

  auto work = c10::make_intrusive<Work>(ledger_, operation, request.tensors(), request.tensors());
  try {
    if (first) {
      // A communicator that is still starting cannot be aborted, so this once the check comes
      // first.
      while (ThreadPool::runNextIfInside()) {
      }
      TORCH_CHECK(checked->get_future().wait_for(2 * timeout) == std::future_status::ready,
                  "timed out behind earlier calls");
      ledger_->throwIfBroken();
      // NCCL starts a communicator only in a call that all ranks make together.
      Tensors token{at::zeros({1}, at::device(call.device))};
      nccl->allreduce(token)->synchronize();
    }
    const c10::impl::VirtualGuardImpl streams(call.device.type());
    for (const at::Tensor& tensor : request.tensors()) {
      streams.recordDataPtrOnStream(tensor.storage().data_ptr(), lane.stream);
    }
    if (const auto& norms = request.norms()) {
      streams.recordDataPtrOnStream(norms->storage().data_ptr(), lane.stream);
    }
    enqueue(request, lane);
  } catch (const std::exception& failure) {
    std::rethrow_exception(ledger_->fail(*operation, causeOf(failure)));
  }
  work->publishOnStream();
  return work;
}

}  // namespace adasum
