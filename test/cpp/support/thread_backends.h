// Stand-ins for Gloo and NCCL that move real data between ranks in one process.
#pragma once

#include <c10/core/StreamGuard.h>

#include "backend/engine/work.h"
#include "support/queue_device.h"
#include "support/thread_network.h"
#include "transport/gloo/gloo_transport.h"

namespace adasum::test {

class ThreadBackend : public c10d::Backend {
 public:
  ThreadBackend(ThreadNetwork& network, int rank)
      : c10d::Backend(rank, network.size()), network_(network) {}

  void setTimeout(std::chrono::milliseconds /*timeout*/) override {}
  void abort() override { network_.breakAll(); }

 protected:
  Message messageOf(const at::Tensor& tensor, int peer) {
    posted_.push_back(tensor);
    return {peer, static_cast<std::byte*>(tensor.data_ptr()),
            static_cast<int64_t>(tensor.nbytes())};
  }

  void postBroadcast(const at::Tensor& tensor, int64_t root) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_ && (rank_ == root || peer == root)) {
        (rank_ == root ? sends_ : receives_).push_back(messageOf(tensor, peer));
      }
    }
  }

  // Returns the task that delivers what has been posted. Like torch's backends, it holds the
  // tensors until then.
  std::function<void()> takePosted() {
    return [&network = network_, rank = rank_, sends = std::exchange(sends_, {}),
            receives = std::exchange(receives_, {}), kept = std::exchange(posted_, {})] {
      network.exchange(rank, sends, receives, std::chrono::seconds(20));
    };
  }

  ThreadNetwork& network_;
  std::vector<Message> sends_;
  std::vector<Message> receives_;
  Tensors posted_;
};

// Messages move inside wait(), as far as a caller can tell on Gloo too.
class ThreadGloo final : public ThreadBackend {
 public:
  using ThreadBackend::ThreadBackend;

  WorkPtr send(Tensors& tensors, int peer, int /*tag*/) override {
    sends_.push_back(messageOf(tensors[0], peer));
    return c10::make_intrusive<Delivery>(*this);
  }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    if (tag > kReservedTag) {
      abort();
      throw std::runtime_error("disconnected");
    }
    receives_.push_back(messageOf(tensors[0], peer));
    return c10::make_intrusive<Delivery>(*this);
  }

 private:
  struct Delivery final : c10d::Work {
    explicit Delivery(ThreadGloo& gloo) : gloo(gloo) {}
    bool wait(std::chrono::milliseconds /*timeout*/) override {
      gloo.takePosted()();
      return true;
    }
    ThreadGloo& gloo;
  };
};

// Runs on a stream of its own, except for calls that are not async, for which it returns no Work.
class ThreadNccl final : public ThreadBackend {
 public:
  using ThreadBackend::ThreadBackend;

  std::chrono::milliseconds latency{0};

  void startCoalescing() override { grouped_ = true; }
  WorkPtr endCoalescing() override {
    grouped_ = false;
    return launch({});
  }
  WorkPtr send(Tensors& tensors, int peer, int /*tag*/) override {
    sends_.push_back(messageOf(tensors[0], peer));
    return grouped_ ? WorkPtr() : launch(tensors);
  }
  WorkPtr recv(Tensors& tensors, int peer, int /*tag*/) override {
    receives_.push_back(messageOf(tensors[0], peer));
    return grouped_ ? WorkPtr() : launch(tensors);
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    postBroadcast(tensors[0], options.rootRank);
    if (options.asyncOp) {
      return launch(tensors);
    }
    deliver();
    return {};
  }
  // Only ever asked for to start the communicator.
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& /*options*/) override {
    return launch(tensors);
  }

 private:
  struct Queued final : c10d::Work {
    bool isCompleted() override { return end.query(); }
    std::exception_ptr exception() const override {
      return *failed ? std::make_exception_ptr(std::runtime_error("the network failed")) : nullptr;
    }
    void synchronize() override { end.block(currentStream(end.device())); }
    // As we configure it, NCCL's would block the host.
    bool wait(std::chrono::milliseconds /*timeout*/) override { throw std::logic_error("wait()"); }
    FuturePtr getFuture() override { return future; }

    c10::Event end{c10::DeviceType::PrivateUse1};
    FuturePtr future;
    std::shared_ptr<std::atomic<bool>> failed;
  };

  // After a failure the stream runs on over unfinished data, as NCCL's does.
  void deliver() {
    enqueue(queueDevice(rank_), [task = takePosted(), latency = latency, failed = failed_] {
      std::this_thread::sleep_for(latency);
      try {
        task();
      } catch (const std::runtime_error&) {
        *failed = true;
      }
    });
  }

  WorkPtr launch(const Tensors& outputs) {
    c10::Event ready(stream_.device_type());
    ready.record(currentStream(stream_.device()));
    ready.block(stream_);
    const c10::StreamGuard guard(stream_);
    deliver();
    auto work = c10::make_intrusive<Queued>();
    work->end.record(stream_);
    work->failed = failed_;
    work->future = makeFuture(stream_.device());
    work->future->markCompleted(outputs);
    return work;
  }

  c10::Stream stream_ = pooledStream(queueDevice(rank_));
  bool grouped_ = false;
  std::shared_ptr<std::atomic<bool>> failed_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace adasum::test
