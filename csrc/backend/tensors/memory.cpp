#include "backend/tensors/memory.h"

#include <ATen/EmptyTensor.h>

namespace adasum {
namespace {

// These keep their values in another tensor, or nowhere.
constexpr c10::DispatchKeySet kWrappers{
    c10::DispatchKey::ZeroTensor, c10::DispatchKey::Functionalize, c10::DispatchKey::Batched,
    c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper};

}  // namespace

size_t bytesSpannedBy(const at::Tensor& tensor) {
  return tensor.is_contiguous() ? tensor.numel() * tensor.itemsize()
                                : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                                   tensor.itemsize());
}

void checkHasMemory(const at::Tensor& tensor, size_t index) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() ||
      tensor.is_meta()) {
    return;  // whoever cannot take these says so
  }
  const auto noMemory = [&] {
    return c10::str("adasum: tensor ", index, " is a wrapper with no memory of its own; pass the ",
                    "plain tensor inside it, outside of torch.func's transforms");
  };
  TORCH_CHECK_TYPE(!tensor.key_set().has_any(kWrappers) && tensor.has_storage(), noMemory());
  if (tensor.numel() == 0) {
    return;
  }
  const size_t needed = tensor.storage_offset() * tensor.itemsize() + bytesSpannedBy(tensor);
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK_VALUE(storage.nbytes() >= needed, "adasum: the memory of tensor ", index,
                    " has been freed or shrunk: it needs ", needed, " bytes, but has ",
                    storage.nbytes());
  TORCH_CHECK_TYPE(storage.data() != nullptr, noMemory());
}

void checkHaveMemory(c10::ArrayRef<at::Tensor> tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    checkHasMemory(tensors[i], i);
  }
}

}  // namespace adasum
