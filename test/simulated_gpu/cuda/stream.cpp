#include "cuda/stream.h"

#include <atomic>
#include <map>
#include <thread>

#include "cuda/device.h"

namespace simulated {
namespace {

constexpr uint32_t kTasksPerStall = 16;
std::atomic<int> slowMilliseconds = 0;
constexpr uint32_t kLongestStallMicroseconds = 3000;

struct Streams {
  std::recursive_mutex mutex;
  std::vector<Stream*> all;
  std::map<int, Stream*> defaults;
};

Streams& streams() {
  static auto& instance = *new Streams;
  return instance;
}

}  // namespace

extern "C" void simulatedSlowDown(int milliseconds) {
  slowMilliseconds = milliseconds;
}

bool Mark::reached() const {
  if (stream == nullptr) {
    return true;
  }
  const std::scoped_lock lock(stream->mutex_);
  return stream->finished_ >= tasks;
}

void Mark::wait() const {
  if (stream != nullptr) {
    std::unique_lock lock(stream->mutex_);
    stream->changed_.wait(lock, [&] { return stream->finished_ >= tasks; });
  }
}

Stream::Stream(int device, int priority, uint32_t number) : device_(device), priority_(priority) {
  std::seed_seq seed{setting("SIMULATED_GPU_SEED", 0, 0, INT32_MAX), device, int(number)};
  random_.seed(seed);
}

Stream& Stream::make(int device, int priority) {
  const std::scoped_lock lock(streams().mutex);
  return *streams().all.emplace_back(new Stream(device, priority, streams().all.size()));
}

Stream& Stream::of(cudaStream_t handle) {
  if (handle != nullptr && handle != cudaStreamLegacy) {
    return *reinterpret_cast<Stream*>(handle);
  }
  const int device = useDevice();
  const std::scoped_lock lock(streams().mutex);
  Stream*& stream = streams().defaults[device];
  if (stream == nullptr) {
    stream = &make(device, 0);
    stream->isDefault_ = true;
  }
  return *stream;
}

Stream& Stream::forLaunch(cudaStream_t handle) {
  Stream& stream = of(handle);
  if (stream.device() != useDevice()) {
    fault("a launch on a stream of device " + std::to_string(stream.device()) +
          ", while the current device is " + std::to_string(currentDevice()));
  }
  return stream;
}

void Stream::synchronizeDevice(int device) {
  std::unique_lock lock(streams().mutex);
  const std::vector<Stream*> all = streams().all;
  lock.unlock();
  for (Stream* stream : all) {
    if (stream->device() == device) {
      stream->mark().wait();
    }
  }
}

void Stream::push(Task task) {
  const std::scoped_lock lock(mutex_);
  queue_.push_back(std::move(task));
  if (pushed_++ == 0) {
    std::thread([this] { run(); }).detach();
  }
  changed_.notify_all();
}

void Stream::waitFor(Mark other) {
  if (other.stream != this && !other.reached()) {
    push([other] { other.wait(); });
  }
}

Mark Stream::mark() {
  const std::scoped_lock lock(mutex_);
  return {this, pushed_};
}

void Stream::run() {
  for (std::unique_lock lock(mutex_);; changed_.notify_all()) {
    changed_.wait(lock, [&] { return !queue_.empty(); });
    Task task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    if (random_() % kTasksPerStall == 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(random_() % kLongestStallMicroseconds));
    }
    if (!isDefault_) {
      std::this_thread::sleep_for(std::chrono::milliseconds(slowMilliseconds));
    }
    task();
    task = nullptr;
    lock.lock();
    ++finished_;
  }
}

}  // namespace simulated
