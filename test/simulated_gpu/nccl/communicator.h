#pragma once

#include <nccl.h>

#include <set>

#include "cuda/stream.h"
#include "nccl/links.h"

namespace simulated {

// One NCCL call, as transfers and then some arithmetic.
struct Operation {
  std::string algorithm;  // empty for a send or receive
  std::vector<Transfer> transfers;
  Task finish = [] {};
};

// It is never destroyed, so that a use after its end can be reported.
class Communicator {
 public:
  // User Guide, "Creating a Communicator": this waits for all ranks, each on a device of its own.
  Communicator(const std::string& name, int rank, int size);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(peers_.size()); }
  int device() const { return device_; }
  ncclResult_t asyncError() const;

  // Around the part of a group that concerns this communicator.
  void enter();
  void leave() { --inside_; }
  void launch(cudaStream_t stream, std::vector<Operation> operations);

  void finalize();
  void destroy();
  void abort();

  // User Guide, "Error handling and communicator abort": after an asynchronous error nothing
  // progresses, and only ncclCommGetAsyncError tells.
  void loseNetwork();

 private:
  struct Peer {
    size_t host;
    int device;
  };

  void connect(std::span<const Operation> operations);
  void checkAlive() const;
  void noteLoss(int peer);
  void end();

  int rank_;
  int device_;
  Links bootstrap_;
  Links links_;
  std::vector<Peer> peers_;
  std::set<std::string> connected_;
  std::byte greeting_{};
  std::mutex mutex_;
  Mark lastLaunch_;
  std::atomic<ncclResult_t> error_ = ncclSuccess;
  std::atomic<int> inside_ = 0;
  std::atomic<bool> ended_ = false;
};

}  // namespace simulated
