#include "support/queue_device.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/as_strided_native.h>
#include <torch/library.h>

#include <future>
#include <map>

#include "backend/device/streams.h"
#include "common/serial_queue.h"
#include "kernels/cpu/cpu_device.h"

namespace adasum::test {
namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 4;

using Mark = std::shared_future<void>;

std::mutex stateMutex;
std::map<std::pair<int, c10::StreamId>, SerialQueue> queues;
std::map<void*, std::vector<c10::Stream>> users;
std::atomic<int> waitsUntilDrop = 0;
thread_local c10::DeviceIndex activeDevice = 0;
thread_local std::array<c10::StreamId, kDevices> activeStreams{};

void push(c10::Stream stream, std::function<void()> task) {
  const std::scoped_lock lock(stateMutex);
  queues.try_emplace({stream.device_index(), stream.id()}, "test-stream")
      .first->second.post(std::move(task));
}

Mark mark(c10::Stream stream) {
  auto reached = std::make_shared<std::promise<void>>();
  Mark future = reached->get_future().share();
  push(stream, [reached] { reached->set_value(); });
  return future;
}

struct QueueGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return queueDevice(activeDevice); }
  void setDevice(c10::Device device) const override { activeDevice = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return queueDevice(std::exchange(activeDevice, device.index()));
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, device, activeStreams.at(device.index()));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high*/) const override {
    static std::atomic<c10::StreamId> last = 0;
    return c10::Stream(c10::Stream::UNSAFE, device, ++last);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream old = getStream(stream.device());
    activeStreams.at(stream.device_index()) = stream.id();
    return old;
  }
  void synchronizeStream(const c10::Stream& stream) const override { mark(stream).wait(); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag /*flag*/) const override {
    destroyEvent(std::exchange(*event, new Mark(mark(stream))), index);
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Mark*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (stream.device_index() != 0 || --waitsUntilDrop != 0) {
      push(stream, [reached = *static_cast<Mark*>(event)] { reached.wait(); });
    }
  }
  bool queryEvent(void* event) const override {
    return static_cast<Mark*>(event)->wait_for(std::chrono::seconds(0)) ==
           std::future_status::ready;
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    const std::scoped_lock lock(stateMutex);
    if (const auto found = users.find(data.get()); found != users.end()) {
      found->second.push_back(stream);
    }
  }
};

// Like the caching allocator: a freed block is overwritten next in the order of the stream that
// allocated it, unless other streams were recorded as its users.
struct QueueAllocator final : c10::Allocator {
  using Block = std::vector<std::byte>;

  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device = queueDevice(activeDevice);
    auto* block = new Block(bytes + 1);
    const std::scoped_lock lock(stateMutex);
    users[block->data()] = {currentStream(device)};
    return {block->data(), block, release, device};
  }

  static void release(void* context) {
    const std::shared_ptr<Block> block(static_cast<Block*>(context));
    std::unique_lock lock(stateMutex);
    const std::vector<c10::Stream> streams = users.extract(block->data()).mapped();
    lock.unlock();
    std::vector<Mark> marks;
    std::ranges::transform(streams, std::back_inserter(marks), mark);
    const c10::Stream cleaner(c10::Stream::UNSAFE, streams[0].device(), -1);
    push(cleaner, [block, marks] {
      std::ranges::for_each(marks, &Mark::wait);
      std::ranges::fill(*block, std::byte{0xff});
    });
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

QueueAllocator allocator;

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator,
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   dtype.value_or(at::kFloat), format);
}

// Queued work holds device memory by its address alone, as a kernel does.
at::Tensor onHost(const at::Tensor& tensor) {
  return tensor.is_cpu() ? tensor
                         : at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                                         tensor.scalar_type());
}

at::Tensor copyFrom(const at::Tensor& from, const at::Tensor& to, bool nonBlocking) {
  const c10::Device device = from.is_cpu() ? to.device() : from.device();
  enqueue(device, [from = onHost(from), to = onHost(to)] {
    const c10::InferenceMode inference;
    to.copy_(from);
  });
  if (!nonBlocking && from.device() != to.device()) {
    currentStream(device).synchronize();
  }
  return to;
}

at::Tensor& zero(at::Tensor& tensor) {
  copyFrom(at::zeros(tensor.sizes(), tensor.scalar_type()), tensor, true);
  return tensor;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_copy_from", copyFrom);
  library.impl("zero_", zero);
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, QueueGuard)

class QueuedKernels final : public Device {
 public:
  explicit QueuedKernels(c10::Device device) : device_(device) {}

  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    const auto tensor =
        std::make_shared<at::Tensor>(at::empty({bytes}, at::device(device_).dtype(at::kByte)));
    return {tensor, static_cast<std::byte*>(tensor->data_ptr())};
  }
  void copy(std::span<const Copy> copies) override {
    enqueue(device_, [all = std::vector(copies.begin(), copies.end())] { CpuDevice().copy(all); });
  }
  void gram(const Operands& operands, const GramTable& result) override {
    later(operands, [result](const Operands& kept) { CpuDevice().gram(kept, result); });
  }
  void sumTables(const double* tables, int count, const GramTable& result) override {
    enqueue(device_, [=] { CpuDevice().sumTables(tables, count, result); });
  }
  void coefficients(const GramTable& table, const Combination& combination, double* rows,
                    const NormSums& sums) override {
    enqueue(device_, [=] { CpuDevice().coefficients(table, combination, rows, sums); });
  }
  void combine(const Operands& operands, const Combination& combination) override {
    later(operands,
          [combination](const Operands& kept) { CpuDevice().combine(kept, combination); });
  }

 private:
  void later(Operands operands, const std::function<void(const Operands&)>& kernel) {
    enqueue(device_,
            [=, all = std::vector(operands.segments.begin(), operands.segments.end())]() mutable {
              operands.segments = all;
              kernel(operands);
            });
  }

  c10::Device device_;
};

}  // namespace

Accelerator queueAccelerator() {
  return {kType, [](c10::Device device) { return std::make_unique<QueuedKernels>(device); }};
}

void enqueue(c10::Device device, std::function<void()> task) {
  push(currentStream(device), std::move(task));
}

void drainAllStreams() {
  std::unique_lock lock(stateMutex);
  auto finished = std::exchange(queues, {});
  lock.unlock();
  finished.clear();
}

void dropWait(int nth) {
  waitsUntilDrop = nth;
}

}  // namespace adasum::test
