#include "nccl/communicator.h"

#include <cstdlib>

namespace simulated {

Communicator::Communicator(const std::string& name, int rank, int size)
    : rank_(rank),
      device_(currentDevice()),
      bootstrap_(name + "/bootstrap", rank, size),
      links_(name, rank, size),
      peers_(size) {
  // src/misc/utils.cc, getHostHashOnce: this variable makes a process a host of its own. NCCL reads
  // it only once, but tests share their processes.
  const char* host = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
  Peer own{std::hash<std::string>()(host != nullptr ? host : ""), device_};
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < size; ++peer) {
    transfers.push_back({true, peer, reinterpret_cast<std::byte*>(&own), sizeof(Peer)});
    transfers.push_back({false, peer, reinterpret_cast<std::byte*>(&peers_[peer]), sizeof(Peer)});
  }
  bootstrap_.run(transfers, [](int) {});
  // src/init.cc, initTransportsRank: two ranks must not have the same GPU.
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank && peers_[peer].host == own.host && peers_[peer].device == own.device) {
      error_ = ncclInvalidUsage;
    }
  }
}

// User Guide, ncclCommAbort and ncclCommDestroy: both free the communicator.
void Communicator::checkAlive() const {
  if (ended_) {
    fault("an NCCL communicator was used after its abort or destruction");
  }
}

ncclResult_t Communicator::asyncError() const {
  checkAlive();
  return error_;
}

void Communicator::enter() {
  ++inside_;
  checkAlive();
}

// src/group.cc, ncclP2PPreconnectFunc and ncclCollPreconnectFunc: connections are made at their
// first use, on the host, together with the peer.
void Communicator::connect(std::span<const Operation> operations) {
  std::vector<Transfer> greetings;
  for (const Operation& operation : operations) {
    for (const Transfer& transfer : operation.transfers) {
      const std::string way = transfer.sends ? " to " : " from ";
      if (connected_.insert(operation.algorithm + way + std::to_string(transfer.peer)).second) {
        greetings.push_back({transfer.sends, transfer.peer, &greeting_, 1});
      }
    }
  }
  bootstrap_.run(greetings, [](int) {});
}

// src/enqueue.cc, ncclLaunchPrepare: a communicator's kernels run in the order of their launches,
// whatever their streams. User Guide, "Group Calls": a group is one kernel.
void Communicator::launch(cudaStream_t stream, std::vector<Operation> operations) {
  connect(operations);
  Stream& on = Stream::of(stream);
  if (on.device() != device_) {
    fault("NCCL was given a stream of another device than its communicator's");
  }
  count("NCCL launches");
  const std::scoped_lock lock(mutex_);
  on.waitFor(lastLaunch_);
  on.push([this, operations = std::move(operations)] {
    std::vector<Transfer> transfers;
    for (const Operation& operation : operations) {
      transfers.insert(transfers.end(), operation.transfers.begin(), operation.transfers.end());
    }
    if (links_.run(transfers, [this](int peer) { noteLoss(peer); })) {
      for (const Operation& operation : operations) {
        operation.finish();
      }
    }
  });
  lastLaunch_ = on.mark();
}

// src/transport/net_socket.cc and p2p.cc: a closed socket is an error, but a kernel that reads its
// dead neighbour's memory only spins.
void Communicator::noteLoss(int peer) {
  if (peers_[peer].host != peers_[rank_].host) {
    error_ = ncclRemoteError;
  }
}

void Communicator::loseNetwork() {
  links_.stall();
  error_ = ncclRemoteError;
}

// User Guide, ncclCommFinalize: it waits for all operations that were issued.
void Communicator::finalize() {
  std::unique_lock lock(mutex_);
  const Mark last = lastLaunch_;
  lock.unlock();
  last.wait();
}

// User Guide, ncclCommFinalize and ncclCommDestroy: ending a communicator is a collective of the
// ranks on one node. A dead one is excused by its closed socket here, which is kinder than NCCL.
void Communicator::destroy() {
  enter();
  finalize();
  bootstrap_.stopSending();
  for (int peer = 0; peer < size(); ++peer) {
    if (peers_[peer].host == peers_[rank_].host) {
      bootstrap_.waitUntilSilent(peer);
    }
  }
  leave();
  end();
}

// User Guide, "Fault Tolerance": no thread may be inside NCCL during an abort. Kernels then end,
// with their outputs undefined.
void Communicator::abort() {
  checkAlive();
  if (inside_ > 0) {
    fault("ncclCommAbort while another thread is inside NCCL on this blocking communicator");
  }
  end();
}

void Communicator::end() {
  ended_ = true;
  bootstrap_.stop();
  links_.stop();
  finalize();
  bootstrap_.close();
  links_.close();
}

}  // namespace simulated
