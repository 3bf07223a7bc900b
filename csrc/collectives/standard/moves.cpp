#include "collectives/standard/moves.h"

namespace adasum {
namespace {

// Inside a node, `part` goes from `source` to all the others.
void spread(Rounds& rounds, int source, Bytes part) {
  if (source == rounds.rank()) {
    for (const int neighbour : rounds.nodes().members(rounds.nodes().of(source))) {
      rounds.send(neighbour, part);
    }
  }
  rounds.receive(source, part);
}

}  // namespace

Bytes sliceOf(Bytes whole, int index, int count) {
  constexpr int64_t kMultiple = 4096;
  const int64_t length = roundUp(ceilDiv(std::ssize(whole), count), kMultiple);
  const int64_t begin = std::min(index * length, std::ssize(whole));
  return whole.subspan(begin, std::min(length, std::ssize(whole) - begin));
}

void allToAll(Rounds& rounds, std::span<const Bytes> inputs, std::span<const Bytes> outputs) {
  // Not all to rank 0 first.
  for (int step = 1; step < rounds.size(); ++step) {
    const int peer = (rounds.rank() + step) % rounds.size();
    rounds.send(peer, inputs[peer]);
    rounds.receive(peer, outputs[peer]);
  }
  rounds.copy(inputs[rounds.rank()], outputs[rounds.rank()]);
  rounds.run();
}

// Each rank sends its input to its neighbours and to its proxies, which then spread it.
void allGather(Rounds& rounds, std::span<const Bytes> inputs, std::span<const Bytes> outputs) {
  const Nodes& nodes = rounds.nodes();
  const int rank = rounds.rank();
  const int here = nodes.of(rank);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto parts = outputs.subspan(i * rounds.size(), rounds.size());
    for (int peer = 0; peer < rounds.size(); ++peer) {
      const bool near = nodes.of(peer) == here;
      if (near || nodes.proxy(nodes.of(peer), rank) == peer) {
        rounds.send(peer, inputs[i]);
      }
      if (near || nodes.proxy(here, peer) == rank) {
        rounds.receive(peer, parts[peer]);
      }
    }
    rounds.copy(inputs[i], parts[rank]);
  }
  rounds.run();
  if (nodes.count() > 1) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (const auto peer = static_cast<int>(i % rounds.size()); nodes.of(peer) != here) {
        spread(rounds, nodes.proxy(here, peer), outputs[i]);
      }
    }
    rounds.run();
  }
}

// The root deals slices out to its proxies, which gather them and then spread the whole.
void broadcast(Rounds& rounds, Bytes bytes, int root) {
  const Nodes& nodes = rounds.nodes();
  const int rank = rounds.rank();
  const int here = nodes.of(rank);
  const int others = nodes.count() - 1;
  const auto sliceFor = [&](int node) {
    return sliceOf(bytes, node < nodes.of(root) ? node : node - 1, others);
  };
  const auto forOtherNodes = [&](const auto& act) {
    for (int node = 0; node < nodes.count(); ++node) {
      if (node != nodes.of(root)) {
        act(node, nodes.proxy(node, root));
      }
    }
  };
  const bool isProxy = rank != root && rank == nodes.proxy(here, root);
  if (others > 0) {
    if (rank == root) {
      forOtherNodes([&](int node, int proxy) { rounds.send(proxy, sliceFor(node)); });
    } else if (isProxy) {
      rounds.receive(root, sliceFor(here));
    }
    rounds.run();
  }
  if (others > 1) {
    if (isProxy) {
      forOtherNodes([&](int node, int proxy) {
        rounds.send(proxy, sliceFor(here));
        rounds.receive(proxy, sliceFor(node));
      });
    }
    rounds.run();
  }
  spread(rounds, nodes.proxy(here, root), bytes);
  rounds.run();
}

}  // namespace adasum
