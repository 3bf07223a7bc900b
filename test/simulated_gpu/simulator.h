// What the parts of the simulation share. README.md lists the sources that comments cite.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#pragma GCC visibility push(default)
namespace simulated {

using Task = std::function<void()>;

// Adds to what simulated_gpu.counts() reports.
void count(const std::string& what, int64_t by = 1);
// Whether simulated_gpu.fail_next() has asked for this call to fail.
bool toldToFail(const std::string& call);
// For what is undefined on a real GPU. Ends the process.
[[noreturn]] void fault(const std::string& what);

// From an environment variable.
int setting(const char* name, int unset, int least, int most);

int deviceCount();
int currentDevice();
// -1 for host memory.
int deviceOf(const void* address);

// `stream` is a cudaStream_t, which must belong to the current device. Kernels run one at a time.
void launchKernel(void* stream, Task kernel);

}  // namespace simulated
#pragma GCC visibility pop
