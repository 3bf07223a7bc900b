// The memory that the ranks of one host share, and how they wait for each other in it. Ranks go
// here by their *local rank* among those of the host.
//
//     | header | a pipe for each ordered pair: a fifth of the rest | a buffer for each rank |
//
// Only the header has memory behind it at first, so a group that is never used costs little.
#pragma once

#include <atomic>
#include <functional>

#include "transport/transport.h"

namespace adasum {

inline constexpr int64_t kCacheLine = 64;

// A byte stream from one rank to another. Each counter only grows, and has one writer.
struct Pipe {
  alignas(kCacheLine) std::atomic<int64_t> written;
  std::atomic<int64_t> barriers;  // with the reader, that the writer has come to
  alignas(kCacheLine) std::atomic<int64_t> read;
};

class SharedSegment {
 public:
  static constexpr int64_t kBytesPerRank = 5 << 20 | 1 << 16;

  // Takes over `file`, which local rank 0 gets first, and empty. It has no name, so it is gone with
  // the last process that holds it.
  SharedSegment(int file, int localRank, int localSize, int64_t bytesPerRank = kBytesPerRank);
  ~SharedSegment();
  SharedSegment(const SharedSegment&) = delete;
  SharedSegment& operator=(const SharedSegment&) = delete;

  int localRank() const { return localRank_; }
  int localSize() const { return localSize_; }

  // The first rank to call this allocates the pipes and buffers, as large as it can. Returns that
  // rank; the others must await allocationEnded().
  int allocateOnce();
  bool allocationEnded() const;
  // After that, lays them out. False on all ranks alike if there was too little memory.
  bool layOut();

  int64_t pipeBytes() const { return pipeBytes_; }  // whole cache lines
  Pipe& pipe(int from, int to) const;
  std::byte* pipeData(int from, int to) const;

  int64_t bufferBytes() const { return bufferBytes_; }
  std::byte* buffer(int localRank) const { return buffers_ + localRank * bufferBytes_; }

  // Spins briefly and then sleeps, until `ready`. Whoever makes it so must call wake(). Between
  // naps it calls `check`, which ends the wait by throwing.
  void await(const std::function<bool()>& ready, const std::function<void()>& check,
             bool background) const;
  void wake(int localRank) const;

  void leave() const;
  // Whether that rank has left or its process has died.
  bool gone(int localRank) const;

 private:
  struct Allocation;
  struct Member;

  Allocation& allocation() const;
  Member& member(int localRank) const;
  int64_t headerBytes() const;
  void wakeAll() const;

  int file_;
  int localRank_;
  int localSize_;
  bool spins_;  // not if that would keep a core from the rank that we wait for
  int64_t mappedBytes_;
  int64_t pipeBytes_ = 0;
  int64_t bufferBytes_ = 0;
  std::byte* base_ = nullptr;
  std::byte* pipes_ = nullptr;
  std::byte* buffers_ = nullptr;
};

}  // namespace adasum
