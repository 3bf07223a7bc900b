// The standard schedules, on random nodes, memory and sizes.
#include "collectives/standard/moves.h"
#include "collectives/standard/reductions.h"
#include "kernels/cpu/cpu_device.h"
#include "support/catch.h"
#include "support/host.h"
#include "support/numbers.h"
#include "support/thread_network.h"

namespace adasum::test {
namespace {

// Ranks and nodes. The first `sharers` ranks share memory.
struct Cluster {
  std::vector<int> nodes;
  int sharers = 0;
  int64_t bytesPerRank = SharedSegment::kBytesPerRank;
  unsigned inHeap = 0;  // a bit for each rank

  static Cluster at(std::mt19937& random) {
    Cluster cluster{std::vector<int>(1 + random() % 11)};
    const unsigned nodes = random() % 2 == 0 ? 1 : 1 + random() % 4;
    std::ranges::generate(cluster.nodes, [&] { return random() % nodes; });
    cluster.sharers =
        random() % 2 == 0 ? cluster.size() : static_cast<int>(random() % cluster.size());
    cluster.bytesPerRank = random() % 4 == 0 ? 200000 : cluster.bytesPerRank;
    cluster.inHeap = random();
    return cluster;
  }

  int size() const { return static_cast<int>(nodes.size()); }

  // Returns the bytes that each node sent to others, where no ranks share memory.
  std::vector<int64_t> run(const std::function<bool(Rounds&)>& call) const {
    const Host host(sharers < 2 ? 0 : sharers, bytesPerRank);
    ThreadNetwork network(size());
    std::atomic<int> right = 0;
    network.run([&](Transport& inner) {
      const auto transport = host.join(inner);
      CpuDevice device;
      Context context(*transport, device);
      const Schedule schedule(Algorithm::Tree, inner.rank(), nodes);
      const Signature signature;
      const std::function<void()> agreed = [] {};
      for (int again = 0; again < 2; ++again) {
        Rounds rounds(context, schedule, signature, agreed);
        right += call(rounds) ? 1 : 0;
      }
    });
    REQUIRE(right == 2 * size());
    std::vector<int64_t> sent(1 + std::ranges::max(nodes));
    for (int rank = 0; rank < size(); ++rank) {
      for (const auto& [peer, bytes] : network.traffic(rank).bytesTo) {
        sent[nodes[rank]] += nodes[peer] != nodes[rank] ? bytes / 2 : 0;
      }
    }
    return sent;
  }
};

// Small whole numbers, whose sums are exact in any order.
float valueAt(int rank, int part, int64_t index) {
  return static_cast<float>((index * 7 + int64_t{rank} * 31 + int64_t{part} * 13) % 61);
}

// One rank's tensors, of floats.
struct Parts {
  Parts(const Cluster& cluster, int rank, const std::vector<int64_t>& lengths) {
    for (int part = 0; part < std::ssize(lengths); ++part) {
      const Memory& own = memory.emplace_back(4 * lengths[part], (cluster.inHeap >> rank & 1) != 0);
      bytes.push_back(own.bytes());
      for (int64_t i = 0; i < lengths[part]; ++i) {
        own.as<float>()[i] = valueAt(rank, part, i);
      }
    }
  }

  // Whether `part` is the sum of the part `of` on these ranks.
  bool holds(int part, int of, Range ranks) const {
    const std::span<float> values = memory[part].as<float>();
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      float sum = 0;
      for (auto rank = static_cast<int>(ranks.begin); rank < ranks.end; ++rank) {
        sum += valueAt(rank, of, i);
      }
      if (values[i] != sum) {
        return false;
      }
    }
    return true;
  }

  std::vector<Memory> memory;
  std::vector<Bytes> bytes;
};

constexpr Fold kSum{DType::F32, Op::Sum};

bool gathers(const Cluster& cluster, Rounds& rounds, const std::vector<int64_t>& lengths) {
  const Parts input(cluster, rounds.rank(), {lengths[rounds.rank()]});
  const Parts outputs(cluster, 20, lengths);
  allGather(rounds, input.bytes, outputs.bytes);
  bool right = true;
  for (int peer = 0; peer < cluster.size(); ++peer) {
    right = right && outputs.holds(peer, 0, {peer, peer + 1});
  }
  return right;
}

bool scattersSums(const Cluster& cluster, Rounds& rounds, const std::vector<int64_t>& lengths) {
  const int rank = rounds.rank();
  const Parts parts(cluster, rank, lengths);
  reduceScatter(rounds, kSum, parts.bytes, parts.bytes[rank]);
  return parts.holds(rank, rank, {0, cluster.size()}) &&
         (rank == 0 || parts.holds(0, 0, {rank, rank + 1}));
}

bool sums(const Cluster& cluster, Rounds& rounds, int64_t length) {
  const Parts parts(cluster, rounds.rank(), {length});
  allReduce(rounds, payloadOf(kSum.dtype, parts.bytes[0]), {kSum.op});
  return parts.holds(0, 0, {0, cluster.size()});
}

bool broadcasts(const Cluster& cluster, Rounds& rounds, int64_t length, int root) {
  const Parts parts(cluster, rounds.rank(), {length});
  broadcast(rounds, parts.bytes[0], root);
  return parts.holds(0, 0, {root, root + 1});
}

}  // namespace

TEST_CASE("every standard schedule is right on any nodes, memory and sizes") {
  const int seed = GENERATE(range(0, 40));
  std::mt19937 random(seed);
  const Cluster cluster = Cluster::at(random);
  const int ranks = cluster.size();
  const auto anyLength = [&] {
    return static_cast<int64_t>(random() % (size_t{4} << random() % 15));
  };
  std::vector<int64_t> lengths(ranks);
  std::ranges::generate(lengths, anyLength);
  const int64_t length = 3 * anyLength();
  const int root = static_cast<int>(random() % ranks);
  CAPTURE(seed, cluster.nodes, cluster.sharers, lengths, length, root);

  cluster.run([&](Rounds& rounds) { return gathers(cluster, rounds, lengths); });
  cluster.run([&](Rounds& rounds) { return scattersSums(cluster, rounds, lengths); });
  cluster.run([&](Rounds& rounds) { return sums(cluster, rounds, length); });
  cluster.run([&](Rounds& rounds) { return broadcasts(cluster, rounds, length, root); });
  cluster.run([&](Rounds& rounds) {
    const int rank = rounds.rank();
    const Parts parts(cluster, rank, {length});
    reduce(rounds, kSum, parts.bytes[0], root);
    return parts.holds(0, 0, rank == root ? Range{0, ranks} : Range{rank, rank + 1});
  });
  cluster.run([&](Rounds& rounds) {
    const int rank = rounds.rank();
    const Parts inputs(cluster, rank, lengths);
    const Parts outputs(cluster, 20, std::vector(ranks, lengths[rank]));
    allToAll(rounds, inputs.bytes, outputs.bytes);
    bool right = true;
    for (int peer = 0; peer < ranks; ++peer) {
      right = right && outputs.holds(peer, rank, {peer, peer + 1});
    }
    return right;
  });
}

TEST_CASE("a payload crosses the network once for each node") {
  const Cluster cluster{GENERATE(std::vector{0, 0, 0, 1, 1, 2}, std::vector{0, 1, 0, 1, 0, 1})};
  const int nodes = 1 + std::ranges::max(cluster.nodes);
  constexpr int64_t kPart = 400000;  // more than one piece
  const std::vector<int64_t> lengths(6, kPart);
  const auto parts = [](int64_t bytes) {
    return Approx(static_cast<double>(bytes) / 4 / kPart).margin(0.01);
  };
  const auto gathered =
      cluster.run([&](Rounds& rounds) { return gathers(cluster, rounds, lengths); });
  const auto scattered =
      cluster.run([&](Rounds& rounds) { return scattersSums(cluster, rounds, lengths); });
  const auto summed = cluster.run([&](Rounds& rounds) { return sums(cluster, rounds, kPart); });
  for (int node = 0; node < nodes; ++node) {
    const auto members = std::ranges::count(cluster.nodes, node);
    CHECK(parts(gathered[node]) == members * (nodes - 1));
    CHECK(parts(scattered[node]) == 6 - members);
    CHECK(parts(summed[node]) == 2.0 * (nodes - 1) / nodes);
  }
  const auto sent =
      cluster.run([&](Rounds& rounds) { return broadcasts(cluster, rounds, kPart, 1); });
  CHECK(parts(sent[cluster.nodes[1]]) == 1);
  CHECK(parts(std::reduce(sent.begin(), sent.end())) == nodes - 1);
}

TEST_CASE("any number of inputs are folded at once, with one rounding", "[kernels]") {
  const Loops* loops = GENERATE(from_range(supportedLoops()));
  const DType dtype = GENERATE(from_range(kFloating));
  const int64_t length = GENERATE(1, 16, 37);
  CAPTURE(loops->name, dtype, length);
  // In 16 bits, adding a one to the first changes nothing.
  std::vector<Array> inputs(33, Array(dtype, Vector(length + 1, 1)));
  inputs[0] = Array(dtype, Vector(length + 1, 4096));
  std::vector<const std::byte*> data(inputs.size());
  std::ranges::transform(inputs, data.begin(), &Array::data);
  const std::vector<double> ones(inputs.size(), 1);
  loops->combine({dtype, 33, data.data(), length}, Op::Sum, ones.data(), 1, {inputs[0].data()});
  Vector expected(length, 4128);
  expected.push_back(4096);
  REQUIRE(inputs[0].values() == expected);
}

}  // namespace adasum::test
