#pragma once

#include "transport/gloo/lookout.h"
#include "transport/transport.h"

namespace adasum {

class GlooTransport final : public BackgroundTransport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo);

  void exchangeWhile(Messages sends, Messages receives,
                     const std::function<void()>& meanwhile) override;
  Traits traits() const override { return {.overSockets = true}; }
  void disconnect() override;
  bool lost(int peer) override { return isConnectionLost(*gloo_, peer); }

 private:
  c10::intrusive_ptr<c10d::Backend> gloo_;
  Lookout lookout_{*gloo_};
};

}  // namespace adasum
