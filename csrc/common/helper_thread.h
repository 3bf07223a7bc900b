#pragma once

#include <chrono>
#include <functional>

namespace adasum {

// For a library's call that may never return. Runs it on a new thread and waits, for as long as
// `keepWaiting` says so after each `period`. If that declines or throws, the thread is left behind.
// Returns whether the call has ended, and throws what it has thrown.
bool runOnHelper(std::function<void()> call, std::chrono::milliseconds period,
                 const std::function<bool()>& keepWaiting);

}  // namespace adasum
