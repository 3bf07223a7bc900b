#include "backend/backend.h"

#include "transport/c10d_transport.h"

namespace adasum {

Backend::Backend(Setup setup)
    : c10d::Backend(setup.gloo->getRank(), setup.gloo->getSize()),
      gloo_(std::move(setup.gloo)),
      ledger_(std::make_shared<Ledger>(Ledger::Setup{rank_, size_, std::move(setup.store),
                                                     setup.timeout, setup.settings.blockingWait,
                                                     [this] { disconnect(); }})),
      host_(c10::make_intrusive<HostCollectives>(ledger_, gloo_)),
      device_(ledger_, setup.accelerator, std::move(setup.makeNccl)),
      reducer_(std::make_shared<Reducer>(ledger_, std::make_unique<C10dTransport>(gloo_, at::kCPU),
                                         setup.settings, setup.accelerator)),
      split_(std::move(setup.split)) {}

Backend::~Backend() {
  try {
    close({});
  } catch (const std::exception& error) {
    LOG(ERROR) << "adasum: " << causeOf(error);
  }
}

void Backend::disconnect() {
  disconnectGloo(*gloo_);
  if (const BackendPtr nccl = device_.nccl()) {
    nccl->abort();
  }
}

bool Backend::drain(Clock::time_point deadline) {
  // A receive that nobody has waited for is only an offer, and may never be taken up.
  return std::ranges::all_of(ledger_->pending(), [&](const OperationPtr& operation) {
    const Call& call = operation->call();
    return (!call.collective() && call.type != c10d::OpType::SEND) ||
           operation->blockThread(deadline);
  });
}

void Backend::waitForPendingWorks() {
  drain(Clock::now() + ledger_->timeout());
}

void Backend::shutdown() {
  close(ledger_->timeout());
}

void Backend::abort() {
  ledger_->abort("it was aborted");
  close({});
}

void Backend::close(std::chrono::milliseconds patience) {
  if (closed_) {
    return;
  }
  drain(Clock::now() + patience);
  if (!ledger_->pending().empty()) {
    ledger_->abort("it was destroyed with calls unfinished");
  }

  std::unique_lock lock(issuing_);
  if (closed_) {
    return;
  }
  TORCH_CHECK(!reducer_->progress().inside() && !host_->waiters().inside(),
              "adasum: a group cannot be destroyed from a callback of its own future");
  closed_ = true;
  lock.unlock();

  // Anything that slipped in meanwhile, and the callbacks that Gloo's threads still owe.
  if (!ledger_->pending().empty()) {
    ledger_->abort("it was destroyed with calls unfinished");
  }
  for (const OperationPtr& operation : ledger_->pending()) {
    operation->blockThread();
  }
  ledger_->close();
  reducer_->progress().join();
  host_->waiters().join();
  device_.shutdown();
  // Python may keep this object for long; its threads, sockets and memory go now.
  reducer_.reset();
  host_.reset();
  gloo_.reset();
  lastSplit_.reset();
}

int64_t Backend::scratchBytes() {
  waitForPendingWorks();
  const std::scoped_lock lock(issuing_);
  return closed_ ? 0 : reducer_->scratchBytes();
}

c10d::ErrorType Backend::getError() {
  if (ledger_->broken()) {
    return c10d::ErrorType::COMM_ERROR;
  }
  const BackendPtr nccl = device_.nccl();
  return nccl ? nccl->getError() : c10d::ErrorType::SUCCESS;
}

c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  auto options = c10::make_intrusive<Options>(getBackendName(), ledger_->timeout());
  options->group_name = getGroupUid();
  return options;
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  issue([&] {
    ledger_->setTimeout(timeout);
    gloo_->setTimeout(timeout);
    if (const BackendPtr nccl = device_.nccl()) {
      nccl->setTimeout(timeout);
    }
    return WorkPtr();
  });
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  if (const BackendPtr nccl = device_.start(device)) {
    nccl->setBoundDeviceId(device);
    nccl->eagerConnectSingleDevice(device);
  }
}

BackendPtr Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                          const std::vector<int>& ranks,
                          const c10::intrusive_ptr<Options>& options) {
  if (std::ranges::count(ranks, rank_) == 0) {
    return {};
  }
  // Torch may ask once for each device type, with the same store, and keeps only the first answer.
  if (lastSplitStore_.lock() != store) {
    lastSplit_ = split_(store, ranks, options->group_name, options->timeout);
    lastSplitStore_ = store;
  }
  return lastSplit_;
}

}  // namespace adasum
