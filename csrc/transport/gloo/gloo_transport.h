#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/transport.h"

namespace adasum {

// Keeps our messages apart from the user's sends and receives on the same connections.
inline constexpr int kReservedTag = 0x7ADA5000;
// So many tags after it are never sent on. Tags pick one of Gloo's contexts, of which there is one
// for each network interface.
inline constexpr int kReservedTags = 16;

class GlooTransport final : public BackgroundTransport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo);

  void exchangeWhile(Messages sends, Messages receives,
                     const std::function<void()>& meanwhile) override;
  Traits traits() const override { return {.overSockets = true}; }
  void disconnect() override;
  bool lost(int peer) override;

 private:
  c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace adasum
