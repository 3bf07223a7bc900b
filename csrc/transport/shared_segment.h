// The memory that the ranks of one host share, and how they wait for each other in it. Ranks are
// numbered here by their *seat* among those of the host.
#pragma once

#include <atomic>
#include <functional>

#include "transport/transport.h"

namespace adasum {

inline constexpr int64_t kLine = 64;  // of the cache

// A byte stream from one seat to another. Each counter only grows, and has one writer.
struct Pipe {
  alignas(kLine) std::atomic<int64_t> written;
  std::atomic<int64_t> meetings;  // with the reader, that the writer has come to
  alignas(kLine) std::atomic<int64_t> read;
};

class SharedSegment {
 public:
  // Takes over `file`, which holds zeros and whose pages are all allocated. It has no name, so it
  // is gone with the last process that holds it.
  SharedSegment(int file, int seat, int seats);
  ~SharedSegment();
  SharedSegment(const SharedSegment&) = delete;
  SharedSegment& operator=(const SharedSegment&) = delete;

  int seat() const { return seat_; }
  int seats() const { return seats_; }

  int64_t pipeBytes() const { return pipeBytes_; }  // whole lines
  Pipe& pipe(int from, int to) const;
  std::byte* pipeData(int from, int to) const;

  int64_t paneBytes() const { return paneBytes_; }
  std::byte* pane(int seat) const { return panes_ + seat * paneBytes_; }

  // Spins briefly and then sleeps, until `ready`. Whoever makes it so must call wake(). Between
  // naps it calls `check`, which ends the wait by throwing.
  void await(const std::function<bool()>& ready, const std::function<void()>& check) const;
  void wake(int seat) const;

  void leave() const;
  // Whether that seat has left or its process has died.
  bool gone(int seat) const;

 private:
  struct Seat;
  Seat& state(int seat) const;

  int file_;
  int seat_;
  int seats_;
  bool spins_;  // not if that would keep a core from the rank that we wait for
  int64_t bytes_ = 0;
  int64_t pipeBytes_ = 0;
  int64_t paneBytes_ = 0;
  std::byte* base_ = nullptr;
  std::byte* pipes_ = nullptr;
  std::byte* panes_ = nullptr;
};

}  // namespace adasum
