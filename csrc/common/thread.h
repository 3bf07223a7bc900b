#pragma once

#include <functional>
#include <thread>

namespace adasum {

// How every thread of ours starts. `name` is a literal of up to 15 characters. If the system
// refuses, throws a std::runtime_error that names the thread and the cure.
std::thread startThread(const char* name, std::function<void()> body);

}  // namespace adasum
