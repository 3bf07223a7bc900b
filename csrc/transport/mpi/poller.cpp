#include "transport/mpi/poller.h"

#include "common/thread.h"
#include "transport/abandon.h"

namespace adasum {

void MpiWork::complete(const std::exception_ptr& error) {
  if (error) {
    abandon(tensor_);
  }
  finish(error);
  error ? future_->setError(error) : future_->markCompleted();
}

Poller::Poller(std::shared_ptr<Communicator> communicator)
    : communicator_(std::move(communicator)) {
  finisher_.start();
  thread_ = startThread("adasum-mpi", [this] { run(); });
}

Poller::~Poller() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

c10::intrusive_ptr<c10d::Work> Poller::follow(c10::intrusive_ptr<MpiWork> work) {
  {
    const std::scoped_lock lock(mutex_);
    added_.push_back({work});
  }
  wake_.notify_one();
  return work;
}

void Poller::run() {
  std::list<Entry> entries;
  while (true) {
    {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return stopping_ || !entries.empty() || !added_.empty(); });
      entries.splice(entries.end(), added_);
    }
    if (entries.empty()) {
      return;
    }
    const auto newest = entries.back().started;
    if (entries.remove_if([&](const Entry& entry) { return poll(entry); }) == 0) {
      pause(Clock::now() - newest);
    }
  }
}

bool Poller::poll(const Entry& entry) {
  MpiWork& work = *entry.work;
  std::exception_ptr error;
  try {
    if (!work.requests.test()) {
      if (communicator_->broken()) {
        throw Error({Failure::Kind::Disconnected});
      }
      return false;
    }
  } catch (const std::runtime_error&) {
    work.requests.abandon();
    error = std::current_exception();
  }
  finisher_.post([work = entry.work, error] { work->complete(error); });
  return true;
}

}  // namespace adasum
