#include "common/thread.h"

#include <pthread.h>

#include <system_error>

#include "common/messages.h"

namespace adasum {

std::thread startThread(const char* name, std::function<void()> body) {
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    throw std::runtime_error(noThreadMessage(name, error.code().message()));
  }
}

}  // namespace adasum
