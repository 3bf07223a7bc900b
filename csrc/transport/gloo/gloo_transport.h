#pragma once

#include "transport/gloo/gloo_messenger.h"

namespace adasum {

class GlooTransport final : public BackgroundTransport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo);

  void exchangeWhile(Messages sends, Messages receives,
                     const std::function<void()>& meanwhile) override;
  Traits traits() const override { return {.overSockets = true}; }
  std::shared_ptr<Messenger> makeMessenger(std::chrono::milliseconds /*timeout*/) override {
    return std::make_shared<GlooMessenger>(gloo_);
  }
  void disconnect() override;
  bool lost(int peer) override { return isConnectionLost(*gloo_, peer); }

 private:
  c10::intrusive_ptr<c10d::Backend> gloo_;
  ConnectionMonitor monitor_{*gloo_};
};

}  // namespace adasum
