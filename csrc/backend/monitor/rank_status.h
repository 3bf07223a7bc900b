// Finding out through the store who is missing, when the group's own connections cannot tell.
#pragma once

#include "backend/engine/operation.h"

namespace adasum {

class RankStatus {
 public:
  RankStatus(c10::intrusive_ptr<c10d::Store> store, int rank, int size)
      : store_(std::move(store)), rank_(rank), size_(size) {}

  // Every rank that notices a failure reports it, and says whom it suspects. A rank that does not
  // report may only be busy, so it counts as missing only if it is suspected. Finds nothing if the
  // store is gone too. Takes a few seconds.
  Diagnosis diagnose(const Operation& failed, const Failure& failure,
                     const std::vector<int>& suspects) const;

  // During a stall, each waiting rank says how far it has come, and may ask who has not.
  void publishProgress(uint64_t sequence) const;
  std::optional<std::vector<int>> ranksBehind(uint64_t sequence) const;

  // Of a rank that has ended a healthy group. The empty one is for any other.
  struct Exit {
    uint64_t collectives = 0;  // that it has finished
    bool isClean = false;      // and not because of an exception
  };
  void publishExit(Exit exit) const;
  Exit exitOf(int peer) const;

  // The latest collective for NCCL that any rank has refused, by the number that it would have had.
  struct Refusal {
    uint64_t sequence = 0;
    int rank = -1;
  };
  void publishRefusal(uint64_t sequence) const;
  Refusal lastRefusal() const;

 private:
  template <class Answer>
  Answer ask(std::function<Answer(c10d::Store&)> question) const;

  c10::intrusive_ptr<c10d::Store> store_;
  int rank_;
  int size_;
  // Whether a question has been given up on and is still unanswered.
  std::shared_ptr<std::atomic<bool>> stuck_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace adasum
