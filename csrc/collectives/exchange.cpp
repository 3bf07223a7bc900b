#include "collectives/exchange.h"

#include <algorithm>

namespace adasum {

bool Exchange::drops(int peer, Range range) const {
  return range.empty() || peer == context_.transport.rank();
}

std::byte* Exchange::flat(Range range) {
  return context_.flat.reserve(payload_.bytes(payload_.size())) + payload_.bytes(range.begin);
}

void Exchange::send(int peer, Range range) {
  if (drops(peer, range)) {
    return;
  }
  std::byte* data = payload_.find(range);
  if (data == nullptr) {
    data = flat(range);
    toGather_.push_back(range);
  }
  sends_.push_back({peer, data, payload_.bytes(range.size())});
}

void Exchange::receive(int peer, Range range) {
  if (drops(peer, range)) {
    return;
  }
  std::byte* data = payload_.find(range);
  if (data == nullptr) {
    data = flat(range);
    payload_.scatter(range, data, toScatter_);
  }
  receiveAside(peer, range, data);
}

void Exchange::receiveAside(int peer, Range range, std::byte* into) {
  if (!drops(peer, range)) {
    receives_.push_back({peer, into, payload_.bytes(range.size())});
  }
}

void Exchange::run() {
  if (sends_.empty() && receives_.empty()) {
    return;
  }
  // What goes to several peers is gathered once.
  std::ranges::sort(toGather_, {}, &Range::begin);
  std::vector<Copy> copies;
  int64_t gathered = 0;
  for (const Range range : toGather_) {
    const Range fresh = range & Range{gathered, payload_.size()};
    payload_.gather(fresh, flat(fresh), copies);
    gathered = std::max(gathered, range.end);
  }
  context_.device.copy(copies);
  context_.transport.exchange(sends_, receives_);
  context_.device.copy(toScatter_);
}

}  // namespace adasum
