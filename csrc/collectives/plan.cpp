#include "collectives/plan.h"

#include <algorithm>
#include <map>
#include <span>

#include "collectives/context.h"

namespace adasum {
namespace {

constexpr size_t kMostPeers = 64;

class Planner {
 public:
  Planner(int rank, int size, int radix, bool acrossNodes)
      : rank_(rank), size_(size), radix_(radix), acrossNodes_(acrossNodes) {}

  Partial reduce(std::vector<Partial> partials, bool insideNode) {
    while (partials.size() > 1) {
      std::vector<Partial> next;
      for (std::span rest(partials); !rest.empty();) {
        const auto block =
            rest.first(std::min<size_t>(insideNode ? kMaxInputs : radix_, rest.size()));
        next.push_back(block.size() == 1 ? block[0] : combine(block, insideNode));
        rest = rest.subspan(block.size());
      }
      partials = std::move(next);
    }
    return partials[0];
  }

  Plan take() { return std::move(plan_); }

 private:
  Partial combine(std::span<Partial> inputs, bool insideNode) {
    // A holder of a small block would otherwise talk to every holder of a large one.
    size_t fewest = size_;
    for (const Partial& input : inputs) {
      fewest = std::min(fewest, input.holders.size());
    }
    Partial result{{}, 0, insideNode};
    for (Partial& input : inputs) {
      while (input.holders.size() > kMostPeers / radix_ * fewest) {
        input = narrow(input);
      }
      result.ranks += input.ranks;
    }
    result.holders = chooseOwners(inputs);
    record(inputs, result, insideNode);
    return result;
  }

  Layout chooseOwners(std::span<const Partial> inputs) const {
    const Layout& first = inputs[0].holders;
    const bool alike = std::ranges::all_of(inputs, [&](const Partial& input) {
      return std::ranges::equal(input.holders, first, [](const Share& a, const Share& b) {
        return a.index == b.index && a.parts == b.parts;
      });
    });
    // Over the many stages of a tree of pairs, cutting anew would add up to too many bytes.
    if (!alike && radix_ == 2 && !acrossNodes_) {
      return first;
    }
    // Each input's holders own an equal part, so that every block, or node, sends as much. Where
    // all are cut alike, an owner's part can lie inside what it holds, and need not move.
    Layout owners;
    const int64_t count = std::ssize(inputs);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t holders = std::ssize(inputs[i].holders);
      for (int64_t h = 0; h < holders; ++h) {
        const Share& held = inputs[i].holders[h];
        owners.push_back(alike ? Share{held.rank, held.index * count + i, held.parts * count}
                               : Share{held.rank, i * holders + h, count * holders});
      }
    }
    std::ranges::sort(owners, [](const Share& a, const Share& b) {
      return a.index * b.parts < b.index * a.parts;
    });
    return owners;
  }

  Partial narrow(const Partial& input) {
    Partial result{{}, input.ranks, input.fresh};
    const int64_t holders = ceilDiv(std::ssize(input.holders), kMaxInputs);
    for (int64_t h = 0; h < holders; ++h) {
      result.holders.push_back({input.holders[h * kMaxInputs].rank, h, holders});
    }
    record({&input, 1}, result, false);
    return result;
  }

  void record(std::span<const Partial> inputs, const Partial& result, bool insideNode) {
    for (int i = 0; i < std::ssize(inputs); ++i) {
      if (std::ranges::count(inputs[i].holders, rank_, &Share::rank) > 0) {
        plan_.push_back(
            {{inputs.begin(), inputs.end()}, i, result.holders, insideNode, result.ranks == size_});
      }
    }
  }

  int rank_;
  int size_;
  int radix_;
  bool acrossNodes_;
  Plan plan_;
};

Partial inputOf(int rank) {
  return {{{rank, 0, 1}}, 1};
}

}  // namespace

Range Share::of(int64_t elements) const {
  const auto cut = [&](int64_t at) {
    const int64_t exact = elements / parts * at + elements % parts * at / parts;
    return at == parts ? elements : exact / kSliceAlignment * kSliceAlignment;
  };
  return {cut(index), cut(index + 1)};
}

Range rangeOf(const Layout& layout, int rank, int64_t elements) {
  const auto share = std::ranges::find(layout, rank, &Share::rank);
  return share == layout.end() ? Range{} : share->of(elements);
}

std::vector<int> ranksOf(const Layout& layout) {
  std::vector<int> ranks(layout.size());
  std::ranges::transform(layout, ranks.begin(), &Share::rank);
  return ranks;
}

Plan planTree(int rank, int size, int radix) {
  std::vector<Partial> inputs(size);
  for (int i = 0; i < size; ++i) {
    inputs[i] = inputOf(i);
  }
  Planner planner(rank, size, radix, /*acrossNodes=*/false);
  planner.reduce(std::move(inputs), false);
  return planner.take();
}

Plan planHierarchy(int rank, const std::vector<int>& nodeOfRank, int radix) {
  const int size = static_cast<int>(nodeOfRank.size());
  std::map<int, size_t> positions;
  std::vector<std::vector<Partial>> nodes;  // in order of their lowest rank
  for (int i = 0; i < size; ++i) {
    const size_t position = positions.emplace(nodeOfRank[i], nodes.size()).first->second;
    nodes.resize(positions.size());
    nodes[position].push_back(inputOf(i));
  }
  Planner planner(rank, size, radix, /*acrossNodes=*/true);
  std::vector<Partial> means(nodes.size());
  std::ranges::transform(nodes, means.begin(),
                         [&](const auto& members) { return planner.reduce(members, true); });
  planner.reduce(std::move(means), false);
  return planner.take();
}

}  // namespace adasum
