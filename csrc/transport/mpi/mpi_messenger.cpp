#include "transport/mpi/mpi_messenger.h"

#include "common/thread.h"
#include "transport/abandon.h"

namespace adasum {

MpiMessenger::MpiMessenger(std::shared_ptr<Communicator> communicator)
    : communicator_(std::move(communicator)) {
  finisher_.start();
  thread_ = startThread("adasum-mpi", [this] { run(); });
}

void MpiMessenger::join() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) {
    thread_.join();
  }
  finisher_.join();
}

Messenger::Id MpiMessenger::post(TaggedMessage message) {
  Entry entry{std::move(message.done), message.message.peer};
  const auto start = message.outgoing ? &Communicator::send : &Communicator::receive;
  std::invoke(start, *communicator_, entry.requests, Communicator::kUser, message.message,
              message.tag);
  {
    const std::scoped_lock lock(mutex_);
    added_.push_back(std::move(entry));
  }
  wake_.notify_one();
  return 0;
}

void MpiMessenger::run() {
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
    if (entries.remove_if([&](Entry& entry) { return poll(entry); }) == 0) {
      pause(Clock::now() - newest);
    }
  }
}

bool MpiMessenger::poll(Entry& entry) {
  std::exception_ptr error;
  try {
    if (!entry.requests.test()) {
      if (communicator_->broken()) {
        throw Error({Failure::Kind::Disconnected});
      }
      return false;
    }
  } catch (const std::runtime_error&) {
    entry.requests.abandon();
    abandon(entry.done);  // with its tensor
    error = std::current_exception();
  }
  const int peer = entry.peer >= 0 ? entry.peer : entry.requests.source;
  finisher_.post([done = std::move(entry.done), peer, error] { done(peer, error); });
  return true;
}

}  // namespace adasum
