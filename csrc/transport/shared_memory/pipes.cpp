#include "transport/shared_memory/pipes.h"

namespace adasum {
namespace {

constexpr uint64_t kPacketsInPipe = 16;
constexpr int kFewestSlots = 16;
// Small enough that the reader starts while the writer goes on, and that it stays in cache.
constexpr int64_t kMostSlotBytes = 64 << 10;

}  // namespace

// Each number only grows, and has one writer.
struct Pipes::Pipe {
  struct alignas(kCacheLine) Line {
    std::atomic<uint64_t> number;  // written last
    Packet packet;
  };
  static_assert(sizeof(Line) == kCacheLine);

  std::array<Line, kPacketsInPipe> ring;
  alignas(kCacheLine) std::atomic<uint64_t> barriers;  // that the writer has come to
  alignas(kCacheLine) std::atomic<uint64_t> read;
  std::atomic<uint64_t> declined;
};

struct Pipes::Readers {
  alignas(kCacheLine) std::atomic<int> count;
};

Pipes::Pipes(const SharedSegment& segment, Lane lane)
    : segment_(segment),
      lane_(lane),
      own_(segment.localRank()),
      slotCount_(std::max(kFewestSlots, 2 * (segment.localSize() - 1))),
      pipes_(segment.lane(lane).data()),
      counts_(segment.localSize()) {
  const int64_t ranks = segment.localSize();
  const int64_t pipesBytes = ranks * (ranks - 1) * int64_t{sizeof(Pipe)};
  const int64_t room = (std::ssize(segment.lane(lane)) - pipesBytes) / ranks / slotCount_;
  slotBytes_ = std::clamp<int64_t>((room / kCacheLine - 1) * kCacheLine, 0, kMostSlotBytes);
  if (slotBytes_ > 0) {
    slots_ = pipes_ + pipesBytes;
    mapPagesNow(pipes_, std::ssize(segment.lane(lane)));
  }
}

Pipes::Pipe& Pipes::pipe(int from, int to) const {
  const int64_t index = int64_t{from} * (segment_.localSize() - 1) + (to < from ? to : to - 1);
  return reinterpret_cast<Pipe*>(pipes_)[index];
}

Pipes::Readers& Pipes::readers(int localRank, int64_t slot) const {
  std::byte* own = slots_ + int64_t{localRank} * slotCount_ * (kCacheLine + slotBytes_);
  return reinterpret_cast<Readers*>(own)[slot];
}

std::byte* Pipes::slot(int localRank, int64_t number) const {
  return reinterpret_cast<std::byte*>(&readers(localRank, slotCount_)) + number * slotBytes_;
}

bool Pipes::hasRoom(int localPeer) {
  Counts& counts = counts_[localPeer];
  if (counts.posted - counts.seenRead == kPacketsInPipe) {
    counts.seenRead = pipe(own_, localPeer).read;
  }
  return counts.posted - counts.seenRead < kPacketsInPipe;
}

uint64_t Pipes::post(int localPeer, const Packet& packet) {
  const uint64_t number = ++counts_[localPeer].posted;
  Pipe::Line& line = pipe(own_, localPeer).ring[number % kPacketsInPipe];
  line.packet = packet;
  line.number = number;
  segment_.doorbell(localPeer, lane_).ring();
  return number;
}

bool Pipes::wasRead(int localPeer, uint64_t number) const {
  return pipe(own_, localPeer).read >= number;
}

bool Pipes::wasDeclined(int localPeer, uint64_t number) const {
  return pipe(own_, localPeer).declined == number;
}

// The lowest that is free, so that few of them take up the cache.
int Pipes::takeSlot(int readerCount, int among) {
  for (int number = 0; number < among; ++number) {
    if (std::atomic<int>& count = readers(own_, number).count; count == 0) {
      count.store(readerCount, std::memory_order_relaxed);  // post() publishes it
      return number;
    }
  }
  return -1;
}

const Packet* Pipes::peek(int localPeer) const {
  const Pipe& from = pipe(localPeer, own_);
  const uint64_t next = from.read + 1;
  const Pipe::Line& line = from.ring[next % kPacketsInPipe];
  return line.number == next ? &line.packet : nullptr;
}

void Pipes::pop(int localPeer, bool decline) {
  Pipe& from = pipe(localPeer, own_);
  if (decline) {
    from.declined = from.read + 1;
  }
  ++from.read;
  segment_.doorbell(localPeer, lane_).ring(Doorbell::kRoom);
}

void Pipes::returnSlot(int localPeer, int64_t number) {
  if (--readers(localPeer, number).count == 0) {
    segment_.doorbell(localPeer, lane_).ring(Doorbell::kRoom);
  }
}

void Pipes::arrive(int localPeer) {
  pipe(own_, localPeer).barriers = ++counts_[localPeer].barriers;
  segment_.doorbell(localPeer, lane_).ring();
}

bool Pipes::hasArrived(int localPeer) const {
  return pipe(localPeer, own_).barriers >= counts_[localPeer].barriers;
}

}  // namespace adasum
