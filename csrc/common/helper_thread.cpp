#include "common/helper_thread.h"

#include <future>
#include <memory>

#include "common/thread.h"

namespace adasum {

bool runOnHelper(std::function<void()> call, std::chrono::milliseconds period,
                 const std::function<bool()>& keepWaiting) {
  auto task = std::make_shared<std::packaged_task<void()>>(std::move(call));
  std::future<void> ended = task->get_future();
  std::thread thread = startThread("adasum-helper", [task = std::move(task)] { (*task)(); });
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
