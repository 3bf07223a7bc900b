#include "backend/engine/errors.h"

#include <c10/util/Exception.h>

namespace adasum {

Failure failureOf(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const Error& ours) {
    return ours.failure();
  } catch (const c10::Error& torchError) {
    return {.kind = Failure::Kind::Library, .detail = torchError.what_without_backtrace()};
  } catch (const std::exception& other) {
    return {.kind = Failure::Kind::Library, .detail = other.what()};
  }
}

std::exception_ptr backendError(const std::string& message) {
  return std::make_exception_ptr(c10::DistBackendError(message));
}

std::exception_ptr exceptionFor(const OperationId& operation, const Failure& failure) {
  return failure.original ? failure.original : backendError(failureMessage(operation, failure));
}

}  // namespace adasum
