// Between exceptions and Failures.
#pragma once

#include "common/messages.h"

namespace adasum {

// What `error` means. Any exception that is not ours counts as a library's failure.
Failure failureOf(const std::exception_ptr& error);

// What the user gets.
std::exception_ptr backendError(const std::string& message);
std::exception_ptr exceptionFor(const OperationId& operation, const Failure& failure);

}  // namespace adasum
