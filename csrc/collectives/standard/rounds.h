#pragma once

#include "collectives/schedule.h"

namespace adasum {

using Bytes = std::span<std::byte>;

// The exchanges of one standard call. All ranks run the same number of *rounds*, and the first also
// compares their signatures. Empty messages are dropped, and one to this rank itself is a copy.
class Rounds {
 public:
  Rounds(Context& context, const Schedule& schedule, const Signature& signature,
         const std::function<void()>& agreed);

  Context& context() const { return context_; }
  int rank() const { return context_.transport.rank(); }
  int size() const { return context_.transport.size(); }
  const Nodes& nodes() const { return schedule_.nodes(); }

  void send(int peer, Bytes bytes);
  void receive(int peer, Bytes bytes);
  void copy(Bytes from, Bytes to);
  void run();
  // See Transport::exchangeInPlace. There may be no copies.
  void runInPlace(const std::function<void(Messages)>& use);

  // Unless a round has done so. Nothing may be written before.
  void agree();
  // Schedule's own allreduce.
  void reduceBySchedule(const Payload& payload, const Reduction& reduction);

 private:
  bool attaches() const;
  void clear();

  Context& context_;
  const Schedule& schedule_;
  const Signature& signature_;
  const std::function<void()>& whenAgreed_;
  bool agreed_ = false;
  Transport::Traits traits_;
  std::vector<Message>& sends_ = context_.sends;
  std::vector<Message>& receives_ = context_.receives;
  std::vector<Copy>& copies_ = context_.copies;
};

}  // namespace adasum
