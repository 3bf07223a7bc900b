// A tensor's *extent* is the addresses from its first byte to its last, and a *run* is a stretch of
// them that it fills without a gap. Tensors whose extents meet form a *cluster*, and only these are
// looked at closely, at a cost that follows their runs and never their extents.
#include "backend/tensors/overlap.h"

#include <numeric>
#include <span>

namespace adasum {
namespace {

struct Addresses {
  uintptr_t begin;
  uintptr_t end;
  size_t tensor;
};

struct Step {
  int64_t bytes;
  int64_t count;

  auto operator<=>(const Step&) const = default;
};

// A tensor as one run, and the steps that repeat it.
struct Pattern {
  int64_t runBytes;
  std::vector<Step> steps;  // shortest first
  int64_t extentBytes;
  bool distinct;  // whether the steps alone show that no two runs meet
};

Pattern patternOf(const at::Tensor& tensor) {
  std::vector<Step> steps;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1) {
      steps.push_back({tensor.stride(d) * tensor.element_size(), tensor.size(d)});
    }
  }
  std::ranges::sort(steps);
  Pattern pattern{tensor.element_size(), {}, tensor.element_size(), true};
  for (const Step& step : steps) {
    if (pattern.steps.empty() && step.bytes == pattern.runBytes) {
      pattern.runBytes *= step.count;
    } else {
      pattern.steps.push_back(step);
    }
    pattern.distinct = pattern.distinct && step.bytes >= pattern.extentBytes;
    pattern.extentBytes += step.bytes * (step.count - 1);
  }
  return pattern;
}

void refuse(size_t one, size_t other) {
  TORCH_CHECK_VALUE(one != other, "adasum: elements of tensor ", one,
                    " overlap in memory, as after expand(); clone it first");
  TORCH_CHECK_VALUE(false, "adasum: tensor ", std::max(one, other),
                    " overlaps another tensor of the same call in memory");
}

// Sorts them, and returns the first that meets the next.
auto findOverlap(std::vector<Addresses>& all) {
  std::ranges::sort(all, {}, &Addresses::begin);
  return std::ranges::adjacent_find(
      all, [](const Addresses& a, const Addresses& b) { return b.begin < a.end; });
}

// The usual case, as with the columns of a matrix, needs no list of runs: all steps are multiples
// of one period, in which each tensor has a place of its own.
bool apartInEveryPeriod(std::span<const Addresses> cluster, const std::vector<Pattern>& patterns) {
  int64_t period = 0;
  for (const Pattern& pattern : patterns) {
    for (const Step& step : pattern.steps) {
      period = std::gcd(period, step.bytes);
    }
  }
  if (period == 0 || !std::ranges::all_of(patterns, &Pattern::distinct)) {
    return false;
  }
  std::vector<Addresses> places;
  for (size_t i = 0; i < cluster.size(); ++i) {
    const uintptr_t begin = (cluster[i].begin - cluster[0].begin) % period;
    places.push_back({begin, begin + patterns[i].runBytes, i});
  }
  return findOverlap(places) == places.end() && std::cmp_less_equal(places.back().end, period);
}

void listRuns(Addresses first, std::span<const Step> steps, std::vector<Addresses>& runs) {
  if (steps.empty()) {
    runs.push_back(first);
    return;
  }
  for (int64_t i = 0; i < steps.back().count; ++i) {
    const int64_t offset = i * steps.back().bytes;
    listRuns({first.begin + offset, first.end + offset, first.tensor},
             steps.first(steps.size() - 1), runs);
  }
}

void checkCluster(const Tensors& tensors, std::span<const Addresses> cluster) {
  std::vector<Pattern> patterns;
  for (const Addresses& extent : cluster) {
    patterns.push_back(patternOf(tensors[extent.tensor]));
    if (std::cmp_greater(tensors[extent.tensor].nbytes(), patterns.back().extentBytes)) {
      refuse(extent.tensor, extent.tensor);
    }
  }
  if ((cluster.size() == 1 && patterns[0].distinct) || apartInEveryPeriod(cluster, patterns)) {
    return;
  }
  std::vector<Addresses> runs;
  for (size_t i = 0; i < cluster.size(); ++i) {
    const uintptr_t begin = cluster[i].begin;
    listRuns({begin, begin + patterns[i].runBytes, cluster[i].tensor}, patterns[i].steps, runs);
  }
  if (const auto run = findOverlap(runs); run != runs.end()) {
    refuse(run->tensor, std::next(run)->tensor);
  }
}

}  // namespace

void checkNoOverlap(const Tensors& tensors) {
  std::vector<Addresses> extents;
  extents.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (const at::Tensor& tensor = tensors[i]; tensor.numel() > 0) {
      const auto begin = reinterpret_cast<uintptr_t>(tensor.data_ptr());
      const size_t bytes = tensor.is_contiguous() ? tensor.nbytes() : patternOf(tensor).extentBytes;
      extents.push_back({begin, begin + bytes, i});
    }
  }
  std::ranges::sort(extents, {}, &Addresses::begin);
  for (auto first = extents.begin(); first != extents.end();) {
    auto last = first + 1;
    for (uintptr_t end = first->end; last != extents.end() && last->begin < end; ++last) {
      end = std::max(end, last->end);
    }
    if (last - first > 1 || !tensors[first->tensor].is_contiguous()) {
      checkCluster(tensors, {first, last});
    }
    first = last;
  }
}

}  // namespace adasum
