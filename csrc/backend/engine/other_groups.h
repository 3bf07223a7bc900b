// After a failure, a stream runs on over the call's undefined result. Later calls of the process's
// other groups would pass that on to ranks which know of no failure. So those calls fail too, until
// the program has seen an error.
#pragma once

#include "backend/engine/operation.h"

namespace adasum {

class GroupState;

namespace otherGroups {

struct Loss {
  std::weak_ptr<GroupState> group;
  Failure failure;
  Clock::time_point failedAt;
  std::vector<OperationPtr> reliedOn;  // the calls that have failed with the group
};

void add(std::weak_ptr<GroupState> group);

// Before the failed group's streams run on. Returns when the other groups' peers have been told.
void spread(const Loss& loss);
// Ask once the call is tracked, so that spread() cannot miss it.
std::optional<Failure> whyNewCallFails();
void noteErrorSeen();

}  // namespace otherGroups
}  // namespace adasum
