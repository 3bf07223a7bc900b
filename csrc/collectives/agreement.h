// Before payloads move, ranks check that they made the same call. The first message of a call has
// a fixed largest size, so it is safe to exchange whatever the calls are.
#pragma once

#include <functional>
#include <stdexcept>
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
  // What went into the hash, for the error. Lists that differ do so in a value before any name.
  std::function<std::vector<Fact>()> describe;
};

// Thrown on every rank alike, with nothing changed and no message left in flight.
struct Disagreement : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Up to this many bytes, over all its peers, can ride on a rank's first messages.
inline constexpr int64_t kCargoBytes = int64_t{128} << 10;

// Each takes a context in host memory and throws Disagreement unless all ranks have one signature.

// For up to kMaxInputs ranks. Delivers `cargo`, if any, as gatherWhole would.
Arrivals agreeDirectly(Context& context, const Signature& signature, const Payload* cargo);
void agreeByTree(Context& context, const Signature& signature);
void agreeOnRing(Context& context, const Signature& signature);

}  // namespace adasum
