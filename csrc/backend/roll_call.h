// Finding out through the store who is missing, when the group's own connections cannot tell.
#pragma once

#include <future>

#include "backend/operation.h"

namespace adasum {

class RollCall {
 public:
  RollCall(c10::intrusive_ptr<c10d::Store> store, int rank, int size)
      : store_(std::move(store)), rank_(rank), size_(size) {}

  // Every rank that notices a failure signs in. Returns a sentence on who did not, or nothing if
  // the store is gone too. Takes a few seconds.
  std::string afterFailure(const Operation& failed);

  // During a stall, each waiting rank says how far it has come, and may ask who has not.
  void announce(uint64_t sequence);
  std::string whoLacks(uint64_t sequence);

 private:
  std::string ask(std::function<std::string(c10d::Store&)> question);

  c10::intrusive_ptr<c10d::Store> store_;
  int rank_;
  int size_;
  std::future<std::string> unanswered_;
};

}  // namespace adasum
