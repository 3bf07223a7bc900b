// A view such as z.conj().imag is negated lazily. Torch's dispatcher hands an op a resolved copy of
// it, and c10d's ops do not tell it to copy their results back. So calls on our groups bypass that
// step, and stage such views themselves. Other backends' calls are left as they are.
#include "backend/c10d/lazy_views.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace adasum {
namespace {

template <class Visit>
void forEachTensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      forEachTensor(item, visit);
    }
  }
}

class Bypass final : public c10::OperatorKernel {
 public:
  Bypass(c10::DispatchKey key, c10::SafeKernelFunction usual)
      : key_(key), usual_(std::move(usual)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    if (bypasses(op.schema(), torch::jit::last(*stack, op.schema().arguments().size()))) {
      op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key_), stack);
    } else {
      usual_.callBoxed(op, keys, stack);
    }
  }

 private:
  static bool bypasses(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
    const auto group = arguments[schema.argumentIndexWithName("process_group").value_or(0)]
                           .toCustomClass<c10d::ProcessGroup>();
    std::optional<c10::DeviceType> device;
    for (const c10::IValue& each : arguments) {
      forEachTensor(each, [&](const at::Tensor& tensor) { device = tensor.device().type(); });
    }
    return device && std::ranges::count(group->getDeviceTypes(), c10::Device(*device)) > 0 &&
           group->getBackend(*device)->getBackendName() == "adasum";
  }

  c10::DispatchKey key_;
  c10::SafeKernelFunction usual_;
};

}  // namespace

void takeLazyViews() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::DispatchKey key : {c10::DispatchKey::Negative, c10::DispatchKey::Conjugate}) {
    // Never deleted, since that would take the kernels away.
    auto* library = new torch::Library(torch::Library::IMPL, "c10d", key, __FILE__, __LINE__);
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = name.name.starts_with("c10d::") ? dispatcher.findSchema(name) : std::nullopt;
      if (op && op->schema().argumentIndexWithName("process_group") &&
          !op->hasKernelForDispatchKey(key)) {
        auto bypass = std::make_unique<Bypass>(key, op->getComputedKernelForDispatchKey(key));
        library->impl(c10::toString(name).c_str(),
                      torch::CppFunction::makeFromBoxedFunctor(std::move(bypass)));
      }
    }
  }
}

}  // namespace adasum
