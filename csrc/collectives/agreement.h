// Before payloads move, ranks check that they made the same call. The first message of a call has
// a fixed largest size, so it is safe to exchange whatever the calls are.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "collectives/tree.h"

namespace adasum {

struct Fact {
  std::string name;
  std::string value;
};

struct Signature {
  uint64_t hash = 0;
  // What went into it, for the error, which names the first fact that has two values.
  std::function<std::vector<Fact>()> describe;
  // For facts that only two ranks know: one adds a hash of each, and the other subtracts it.
  uint64_t balance = 0;
};

inline uint64_t hashOf(std::span<const std::byte> bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

// A payload can be *attached* to a rank's first messages: up to this many bytes over all its peers.
inline constexpr int64_t kAttachedBytes = int64_t{128} << 10;

// Each takes a context in host memory. Unless all ranks have one signature, it throws a
// Disagreement on every rank alike, with nothing changed and no message left in flight.

// For up to kMaxInputs ranks. Delivers the `attached` payload, if any, as gatherWhole would.
Arrivals agreeDirectly(Context& context, const Signature& signature, const Payload* attached);
// For as many. Delivers each peer's first message if that is small, and takes it off the lists.
void agreeAndDeliver(Context& context, const Signature& signature, std::vector<Message>& sends,
                     std::vector<Message>& receives);
void agreeByTree(Context& context, const Signature& signature);
void agreeOnRing(Context& context, const Signature& signature);

}  // namespace adasum
