#include "common/helper_thread.h"

#include <future>
#include <thread>

namespace adasum {

bool runOnHelper(std::function<void()> call, std::chrono::milliseconds period,
                 const std::function<bool()>& keepWaiting) {
  std::packaged_task<void()> task(std::move(call));
  std::future<void> ended = task.get_future();
  std::thread thread(std::move(task));
  try {
    while (ended.wait_for(period) != std::future_status::ready) {
      if (!keepWaiting()) {
        thread.detach();
        return false;
      }
    }
  } catch (...) {
    thread.detach();
    throw;
  }
  thread.join();
  ended.get();
  return true;
}

}  // namespace adasum
