// Finds a rank that keeps the others waiting again and again. All ranks find the same one,
// since they get the same figures with each comparison of their calls.
#pragma once

#include <cstdint>
#include <vector>

namespace adasum {

// How long some ranks waited for the rest to make their previous call, in milliseconds. The last to
// arrive waited least.
struct Waits {
  static constexpr uint32_t kMost = (1 << 23) - 1;

  int32_t lastRank = 0;
  uint32_t least = 0;
  uint32_t second = kMost;  // least
  uint32_t elapsed = 0;     // since the call before that

  void merge(const Waits& other);
};

struct Straggler {
  int rank = -1;       // if there is none
  double waited = 0;   // seconds for which the others waited for it alone
  double elapsed = 0;  // seconds in all
};

class Stragglers {
 public:
  // With the waits of all ranks. Returns whether they have just shown a straggler.
  bool add(const Waits& waits);

  const Straggler& straggler() const { return straggler_; }
  // To all stragglers so far.
  double secondsLost() const { return secondsLost_; }

 private:
  struct Delay {
    int rank;
    int64_t length;
  };

  bool declareIfStraggler(int rank);
  void startAnew();

  std::vector<Delay> delays_;
  int64_t delayed_ = 0;
  int64_t elapsed_ = 0;
  int64_t expiresIn_ = 0;
  Straggler straggler_;
  double secondsLost_ = 0;
};

}  // namespace adasum
