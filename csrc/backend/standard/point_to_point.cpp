#include "backend/standard/point_to_point.h"

#include "backend/standard/host_call.h"
#include "backend/tensors/memory.h"

namespace adasum {

PointToPoint::PointToPoint(Engine& engine, std::shared_ptr<Transport> transport, BackendPtr library)
    : engine_(engine), transport_(std::move(transport)), library_(std::move(library)) {}

WorkPtr PointToPoint::post(Call call, const Tensors& tensors, int tag) {
  checkOneTensor(tensors, call.name);
  TORCH_CHECK_TYPE(isDense(tensors[0]), "adasum: ", call.name, " takes only dense tensors");
  const Transport::Traits traits = transport_->traits();
  Staging staging(traits.takesDeviceMemory);
  // A message may be shorter than the tensor, whose rest must then stay as it is.
  const at::Tensor staged =
      staging.of(tensors[0], call.type == c10d::OpType::SEND ? Staging::kRead : Staging::kUpdate);
  staging.readIn();  // messages have no place in the order of collectives
  call.device = staging.device();

  const bool toItself = call.peer == transport_->rank() && !traits.messagesHaveFutures;
  std::shared_ptr<Mailbox> mailbox;
  WorkPtr posted;
  const auto post = [&] {
    if (toItself || !call.device.is_cpu()) {
      finisher_.start();
    }
    mailbox = toItself ? nullptr : transport_->mailbox(engine_.state().timeout());
    if (mailbox) {
      mailbox_ = mailbox.get();
    } else if (!toItself) {
      posted = postToLibrary(call, staged, tag);
    }
  };
  const auto follow = [&](WorkRef work) {
    Letter letter = letterFor(work, bytesOf(staged), tag, std::move(staging));
    if (posted) {
      followLibrary(work, posted, std::move(letter.done));
    } else if (toItself) {
      matchWithItself(std::move(letter));
    } else {
      work->setHelper([weak = std::weak_ptr(mailbox)](const Operation& operation,
                                                      Clock::time_point deadline) {
        if (const auto alive = weak.lock()) {
          alive->help([&] { return hasEnded(operation.state()); }, operation.call().peer, deadline);
        }
      });
      mailbox->add(std::move(letter));
      if (engine_.state().broken()) {  // perhaps before cancel() knew of the mailbox
        mailbox->cancel();
      }
    }
  };
  return engine_.submit({.call = call,
                         .inputs = tensors,
                         .outputs = tensors,
                         .body = LibraryBody{std::cref(post), std::cref(follow)}});
}

Letter PointToPoint::letterFor(WorkRef work, std::span<std::byte> bytes, int tag, Staging staging) {
  const Call& call = work->operation()->call();
  auto finish = [work, staging = std::move(staging)](int peer, const std::exception_ptr& error) {
    Engine::finish(*work, [&] {
      if (error) {
        std::rethrow_exception(error);
      }
      work->setSourceRank(peer);
      staging.writeBack();
    });
  };
  Letter letter{{call.peer, bytes.data(), std::ssize(bytes)},
                tag,
                call.type == c10d::OpType::SEND,
                std::move(finish)};
  if (!call.device.is_cpu()) {
    letter.done = [this, done = std::move(letter.done)](int peer, const std::exception_ptr& error) {
      finisher_.post([done, peer, error] { done(peer, error); });
    };
  }
  return letter;
}

void PointToPoint::matchWithItself(Letter letter) {
  const int rank = transport_->rank();
  std::unique_lock lock(mutex_);
  const auto first = toItself_.lower_bound(letter.tag);
  if (first == toItself_.end() || first->first != letter.tag ||
      first->second.outgoing == letter.outgoing) {
    toItself_.emplace(letter.tag, std::move(letter));
    const bool cancelled = cancelled_;
    lock.unlock();
    if (cancelled) {
      cancel();
    }
    return;
  }
  const Letter other = std::move(toItself_.extract(first).mapped());
  lock.unlock();
  const Message& sent = (letter.outgoing ? letter : other).message;
  const Message& received = (letter.outgoing ? other : letter).message;
  std::exception_ptr error;
  if (sent.bytes > received.bytes) {
    error = std::make_exception_ptr(std::runtime_error(
        c10::str("this rank sent itself ", sent.bytes, " bytes, but expected ", received.bytes)));
  } else if (sent.bytes > 0) {
    std::memmove(received.data, sent.data, sent.bytes);
  }
  other.done(rank, error);
  letter.done(rank, error);
}

WorkPtr PointToPoint::postToLibrary(const Call& call, const at::Tensor& staged, int tag) {
  Tensors data{staged};
  return call.type == c10d::OpType::SEND   ? library_->send(data, call.peer, tag)
         : call.type == c10d::OpType::RECV ? library_->recv(data, call.peer, tag)
                                           : library_->recvAnysource(data, tag);
}

void PointToPoint::followLibrary(WorkRef work, const WorkPtr& posted, Letter::Done done) {
  const int peer = work->operation()->call().peer;
  // Whoever calls this keeps the library's Work alive.
  const auto ended = [done = std::move(done), peer,
                      &library = *posted](const std::exception_ptr& error) {
    done(peer >= 0 || error ? peer : library.sourceRank(), error);
  };
  if (transport_->traits().messagesHaveFutures) {
    posted->getFuture()->addCallback(
        [ended](c10::ivalue::Future& future) { ended(future.exception_ptr()); });
  } else {
    work->setWaitListener([waiter = waiter_, id = waiter_->add(posted, peer, ended)](bool waiting) {
      waiter->setAwaited(id, waiting);
    });
  }
}

void PointToPoint::cancel() {
  waiter_->cancel();
  if (Mailbox* mailbox = mailbox_) {
    mailbox->cancel();
  }
  std::unique_lock lock(mutex_);
  cancelled_ = true;
  auto unmatched = std::exchange(toItself_, {});
  lock.unlock();
  for (auto& [tag, letter] : unmatched) {
    finisher_.post([done = std::move(letter.done)] {
      done(-1, std::make_exception_ptr(Error({Failure::Kind::Disconnected})));
    });
  }
}

void PointToPoint::join() {
  waiter_->join();
  if (Mailbox* mailbox = mailbox_) {
    mailbox->join();
  }
  finisher_.join();
}

}  // namespace adasum
