#include "backend/backend.h"

#include "transport/abandon.h"

namespace adasum {

Backend::Backend(Setup setup)
    : c10d::Backend(setup.native->getRank(), setup.native->getSize()),
      native_(std::move(setup.native)),
      transport_(std::move(setup.transport)),
      ledger_(std::make_shared<Ledger>(Ledger::Setup{RollCall(setup.store, rank_, size_),
                                                     setup.timeout, setup.settings.blockingWait,
                                                     [this] { disconnect(); }})),
      host_(c10::make_intrusive<HostCollectives>(ledger_, native_,
                                                 transport_->traits().takesDeviceMemory)),
      device_(ledger_, setup.accelerator, std::move(setup.makeNccl)),
      reducer_(std::make_shared<Reducer>(ledger_, transport_, setup.settings, setup.accelerator)),
      split_(std::move(setup.split)) {
  if (setup.settings.watchdog) {
    watchdog_.emplace(ledger_, RollCall(setup.store, rank_, size_), *transport_, setup.accelerator);
  }
}

Backend::~Backend() {
  try {
    close({});
  } catch (const std::exception& error) {
    LOG(ERROR) << "adasum: " << causeOf(error);
  }
}

void Backend::disconnect() {
  transport_->disconnect();
  host_->cancelOpenReceives();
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
  if (!insideCallbackOf(*ledger_)) {
    close({});
  }
}

void Backend::close(std::chrono::milliseconds patience) {
  if (closed_) {
    return;
  }
  TORCH_CHECK(!insideCallbackOf(*ledger_),
              "adasum: a group cannot be destroyed from a callback of its own future");
  const auto abortUnfinished = [&] {
    if (!ledger_->pending().empty()) {
      ledger_->abort("it was destroyed with calls unfinished");
    }
  };
  drain(Clock::now() + patience);
  abortUnfinished();
  if (const std::scoped_lock lock(issuing_); closed_.exchange(true)) {
    return;
  }
  abortUnfinished();  // calls that slipped in meanwhile
  for (const OperationPtr& operation : ledger_->pending()) {
    operation->blockThread();
  }

  watchdog_.reset();
  const bool failed = ledger_->broken();
  ledger_->close();
  reducer_->join();
  host_->waiters().join();
  device_.shutdown(failed);
  if (failed && !transport_->traits().releasesOnFailure) {
    abandon(reducer_);  // with its scratch memory
  }
  // Python may keep this object for long; its threads, sockets and memory go now.
  reducer_.reset();
  host_.reset();
  transport_.reset();
  native_.reset();
  lastSplit_.reset();
}

int64_t Backend::scratchBytes() {
  waitForPendingWorks();
  const std::scoped_lock lock(issuing_);
  return closed_ ? 0 : reducer_->scratchBytes();
}

c10d::ErrorType Backend::getError() {
  return ledger_->broken() ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS;
}

c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  auto options = c10::make_intrusive<Options>(getBackendName(), ledger_->timeout());
  options->group_name = getGroupUid();
  return options;
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  issue([&] {
    ledger_->setTimeout(timeout);
    native_->setTimeout(timeout);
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
    // As on NCCL, so that the child's first messages need not involve all of its ranks.
    if (bound_device_id_) {
      lastSplit_->eagerConnectSingleDevice(*bound_device_id_);
    }
  }
  return lastSplit_;
}

}  // namespace adasum
