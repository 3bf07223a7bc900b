#pragma once

#include <memory>

#include "transport/mpi/mpi_messenger.h"

namespace adasum {

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(std::shared_ptr<Communicator> communicator);

  void exchange(Messages sends, Messages receives) override;
  Traits traits() const override;
  std::shared_ptr<Messenger> makeMessenger(std::chrono::milliseconds /*timeout*/) override {
    return std::make_shared<MpiMessenger>(communicator_);
  }
  void disconnect() override { communicator_->breakOff(); }

 private:
  void await(Requests& requests) const;

  std::shared_ptr<Communicator> communicator_;
};

}  // namespace adasum
