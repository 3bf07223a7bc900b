// After a failure, a stream runs on over the call's undefined result. Later calls of the process's
// other groups would pass that on to ranks which know of no failure. So those calls fail too, until
// the program has seen the error.
#pragma once

#include "backend/engine/operation.h"

namespace adasum {

class GroupState;

namespace otherGroups {

void add(std::weak_ptr<GroupState> group);

// Before the failed group's streams run on. They have relied on these calls, which have failed with
// it. Returns when the other groups' peers have been told.
void spread(std::weak_ptr<GroupState> failed, const Failure& failure,
            const std::vector<OperationPtr>& reliedOn);
// Ask once the call is tracked, so that spread() cannot miss it.
std::optional<Failure> whyNewCallFails();

}  // namespace otherGroups
}  // namespace adasum
