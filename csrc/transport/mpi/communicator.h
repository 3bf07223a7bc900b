#pragma once

#include <mpi.h>

#include <atomic>
#include <vector>

#include "transport/transport.h"

namespace adasum {

// Throws std::runtime_error unless `code` is MPI_SUCCESS.
void checkMpi(int code);

// Starts MPI unless someone else, such as mpi4py, has; then it is theirs to finalize too.
void startMpi();

// Nonblocking calls that complete together.
struct Requests {
  std::vector<MPI_Request> handles;
  std::vector<size_t> receives;  // which of the handles
  int source = -1;               // of the last receive

  MPI_Request* add() { return &handles.emplace_back(MPI_REQUEST_NULL); }
  bool test();
  // Takes back the receives that have not begun. MPI cannot take back anything else.
  void abandon();
};

// A group's place in MPI. Only its members make it.
class Communicator {
 public:
  // Traffic in one channel never matches traffic in another.
  enum Channel : uint8_t { kSchedules, kUser, kChannels };

  Communicator(const std::vector<int>& worldRanks, int tag);
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }
  MPI_Comm operator[](Channel channel) const { return channels_[channel]; }

  // Of any length, zero and beyond 2 GiB included. A peer of -1 receives from anyone.
  void send(Requests& requests, Channel channel, const Message& message, int tag = 0) const;
  void receive(Requests& requests, Channel channel, const Message& message, int tag = 0) const;

  void breakOff() { broken_ = true; }
  bool broken() const { return broken_; }

 private:
  int rank_ = 0;
  int size_ = 0;
  std::vector<MPI_Comm> channels_;
  std::atomic<bool> broken_ = false;
};

}  // namespace adasum
