#include "backend/overlap.h"

#include <span>

namespace adasum {
namespace {

// The addresses from a tensor's first byte to its last.
struct Extent {
  uintptr_t begin;
  uintptr_t end;
  size_t index;
  bool distinct;  // whether its strides alone show that no two of its elements coincide
};

Extent extentOf(const at::Tensor& tensor, size_t index) {
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data_ptr());
  if (tensor.is_contiguous()) {
    return {begin, begin + tensor.nbytes(), index, true};
  }
  std::vector<std::pair<int64_t, int64_t>> dimensions;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    dimensions.emplace_back(tensor.stride(d), tensor.size(d));
  }
  std::ranges::sort(dimensions);
  int64_t reach = 1;
  bool distinct = true;
  for (const auto& [stride, size] : dimensions) {
    distinct = distinct && (size == 1 || stride >= reach);
    reach += stride * (size - 1);
  }
  return {begin, begin + reach * tensor.element_size(), index, distinct};
}

// Decides by marking the bytes that each tensor covers.
void checkExactly(const Tensors& tensors, std::span<const Extent> extents, uintptr_t end) {
  const uintptr_t begin = extents[0].begin;
  const at::Tensor marks = at::zeros({static_cast<int64_t>(end - begin)}, at::kBool);
  int64_t bytes = 0;
  for (const Extent& extent : extents) {
    const at::Tensor& tensor = tensors[extent.index];
    std::vector<int64_t> sizes{tensor.element_size()};
    std::vector<int64_t> strides{1};
    for (int64_t d = 0; d < tensor.dim(); ++d) {
      sizes.push_back(tensor.size(d));
      strides.push_back(tensor.stride(d) * tensor.element_size());
    }
    const at::Tensor covered = marks.as_strided(sizes, strides, extent.begin - begin);
    bytes += covered.numel();
    TORCH_CHECK_VALUE(&extent == extents.data() || !covered.any().item<bool>(), "adasum: tensor ",
                      extent.index, " overlaps another tensor of the same call in memory");
    const bool fits = bytes <= marks.numel();
    if (fits) {
      covered.fill_(true);
    }
    TORCH_CHECK_VALUE(fits && (extent.distinct || marks.count_nonzero().item<int64_t>() == bytes),
                      "adasum: elements of tensor ", extent.index,
                      " overlap in memory, as after expand(); clone it first");
  }
}

}  // namespace

void checkNoOverlap(const Tensors& tensors) {
  std::vector<Extent> extents;
  extents.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].numel() > 0) {
      extents.push_back(extentOf(tensors[i], i));
    }
  }
  std::ranges::sort(extents, {}, &Extent::begin);
  for (auto first = extents.begin(); first != extents.end();) {
    uintptr_t end = first->end;
    auto last = first + 1;
    for (; last != extents.end() && last->begin < end; ++last) {
      end = std::max(end, last->end);
    }
    if (last - first > 1 || !first->distinct) {
      checkExactly(tensors, {first, last}, end);
    }
    first = last;
  }
}

}  // namespace adasum
