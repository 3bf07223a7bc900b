// The words for failures and stalls. docs/guides/troubleshooting.md lists them with their cures.
#pragma once

#include "common/failure.h"

namespace adasum {

// "all_reduce #12", "recv from rank 3"
std::string titleOf(const OperationId& operation);

// The error of `operation`, which may have failed through another's fault.
std::string failureMessage(const OperationId& operation, const Failure& failure);
// The error of a call that is made after `failure`.
std::string refusalMessage(const Failure& failure);
std::string forkedMessage();
std::string noThreadMessage(std::string_view thread, const std::string& cause);

// Nothing has failed in the rest.
std::string waitExpiredMessage(const OperationId& operation, std::chrono::milliseconds given);

struct Stall {
  int rank;
  OperationId operation;
  std::chrono::duration<double> waited;
  std::chrono::duration<double> timeout;
  std::optional<std::vector<int>> missing;  // unknown if the store does not answer
};

std::string stallMessage(const Stall& stall);
std::string stragglerMessage(int globalRank, double waited, double elapsed);

}  // namespace adasum
