// Counts the times that Python's lock is taken. Each time, take_gil() signals one condition
// variable (CPython, Python/ceval_gil.c), and that call can be intercepted where Python's own
// cannot.
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdint>

namespace {

__attribute__((tls_model("initial-exec"))) thread_local pthread_cond_t* lastSignalled = nullptr;
std::atomic<pthread_cond_t*> ofGil = nullptr;
std::atomic<int64_t> takes = 0;

#ifdef __x86_64__
constexpr const char* kVersion = "GLIBC_2.3.2";  // there is an older one too
#else
constexpr const char* kVersion = "GLIBC_2.17";
#endif

}  // namespace

extern "C" {

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int pthread_cond_signal(pthread_cond_t* condition) noexcept {
  static const auto real = reinterpret_cast<decltype(&pthread_cond_signal)>(
      dlvsym(RTLD_NEXT, "pthread_cond_signal", kVersion));
  lastSignalled = condition;
  if (condition == ofGil) {
    ++takes;
  }
  return real(condition);
}

// The calling thread must just have taken the lock, and still hold it.
int64_t simulatedTakeGilCount() {
  ofGil = lastSignalled;
  return takes.exchange(0);
}
}
