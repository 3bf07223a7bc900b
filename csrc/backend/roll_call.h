#pragma once

#include "backend/operation.h"

namespace adasum {

// After a failure has closed the connections, every rank that noticed signs in at the store.
// Returns a sentence on who did not, or nothing if the store is gone too. Takes a few seconds.
std::string callRoll(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                     const Operation& failed);

}  // namespace adasum
