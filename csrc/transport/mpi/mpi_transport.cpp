#include "transport/mpi/mpi_transport.h"

#include "common/clock.h"

#if __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

namespace adasum {

MpiTransport::MpiTransport(std::shared_ptr<Communicator> communicator)
    : Transport(communicator->rank(), communicator->size()),
      communicator_(std::move(communicator)) {}

Transport::Traits MpiTransport::traits() const {
  Traits traits{.interruptible = true, .releasesOnFailure = false, .sendsToItself = true};
#if defined(MPIX_CUDA_AWARE_SUPPORT) || defined(MPIX_GPU_SUPPORT_CUDA)  // Open MPI's, MPICH's
  traits.takesDeviceMemory = MPIX_Query_cuda_support() != 0;
#endif
  return traits;
}

void MpiTransport::exchange(Messages sends, Messages receives) {
  Requests requests;
  try {
    for (const Message& message : sends) {
      communicator_->send(requests, Communicator::kSchedules, message);
    }
    for (const Message& message : receives) {
      communicator_->receive(requests, Communicator::kSchedules, message);
    }
    await(requests);
  } catch (...) {
    requests.abandon();
    throw;
  }
}

void MpiTransport::await(Requests& requests) const {
  const auto begin = Clock::now();
  while (!requests.test()) {
    const auto waited = Clock::now() - begin;
    if (communicator_->broken()) {
      throw Error({Failure::Kind::Disconnected});
    }
    if (waited > waitLimits().timeout) {
      throw Error(timedOut(waitLimits().timeout));
    }
    waitLimits().allowInterrupt(waited);
    pause(waited);
  }
}

}  // namespace adasum
