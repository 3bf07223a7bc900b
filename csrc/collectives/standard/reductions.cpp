#include "collectives/standard/reductions.h"

#include <algorithm>
#include <numeric>

#include "collectives/standard/moves.h"
#include "kernels/cpu/loops.h"

namespace adasum {
namespace {

// What a rank receives in one round over the network, and so about its scratch.
constexpr int64_t kRoundBytes = 4 << 20;
constexpr int64_t kFewestPieceBytes = 64 << 10;

int64_t pieceBytesFor(int64_t senders) {
  return std::max(kRoundBytes / senders / kFewestPieceBytes, int64_t{1}) * kFewestPieceBytes;
}

Bytes pieceOf(Bytes whole, int64_t begin, int64_t bytes) {
  const Range piece = Range{begin, begin + bytes} & Range{0, std::ssize(whole)};
  return piece.empty() ? Bytes() : whole.subspan(piece.begin, piece.size());
}

int64_t longestOf(std::span<const Bytes> parts) {
  return std::ssize(std::ranges::max(parts, {}, &Bytes::size));
}

// One fold of several inputs. For an average, each weighs as many ranks as went into it.
class Folder {
 public:
  Folder(Fold fold, size_t inputs) : fold_(fold), data_(inputs), weights_(inputs, 1) {}

  void weigh(size_t input, size_t ranks) {
    weights_[input] = fold_.op == Op::Average ? static_cast<double>(ranks) : 1;
  }
  void set(size_t input, const std::byte* data) { data_[input] = data; }

  void foldInto(Bytes output) const {
    const bool mean = fold_.op == Op::Average;
    const double scale = mean ? 1 / std::reduce(weights_.begin(), weights_.end()) : 1;
    fastestLoops().combine({fold_.dtype, static_cast<int>(data_.size()), data_.data(),
                            std::ssize(output) / sizeOf(fold_.dtype)},
                           mean ? Op::Sum : fold_.op, weights_.data(), scale, {output.data()});
  }

  // Of this rank's own input, and the others' as they have arrived, in their order.
  void foldInto(Bytes output, size_t own, Bytes ownInput, Messages arrivals) {
    if (!output.empty()) {
      for (size_t i = 0; i < data_.size(); ++i) {
        set(i, i == own ? ownInput.data() : arrivals[i < own ? i : i - 1].data);
      }
      foldInto(output);
    }
  }

 private:
  Fold fold_;
  std::vector<const std::byte*> data_;
  std::vector<double> weights_;
};

// A reduce-scatter among the ranks of this node, in pieces that they read where they arrive.
class NodeScatter {
 public:
  NodeScatter(Rounds& rounds, Fold fold)
      : rounds_(rounds),
        members_(rounds.nodes().members(rounds.nodes().of(rounds.rank()))),
        own_(std::ranges::find(members_, rounds.rank()) - members_.begin()),
        folder_(fold, members_.size()) {
    SharedBuffers* buffers = rounds.context().transport.sharedBuffers();
    const bool shared = buffers != nullptr && std::ranges::all_of(members_, [&](int member) {
                          return buffers->bufferOf(member) != nullptr;
                        });
    pieceBytes_ = shared ? buffers->inPlaceBytes() : pieceBytesFor(std::ssize(members_));
  }

  int64_t scratchBytes(int64_t longest) const {
    return (std::ssize(members_) - 1) * rowBytes(longest);
  }

  // `inputs` has a part for each member.
  void run(std::span<const Bytes> inputs, Bytes output, std::byte* scratch) {
    const int64_t longest = longestOf(inputs);
    for (int64_t at = 0; at < longest; at += pieceBytes_) {
      const Bytes result = pieceOf(output, at, pieceBytes_);
      std::byte* row = scratch;
      for (size_t i = 0; i < members_.size(); ++i) {
        if (i != own_) {
          rounds_.send(members_[i], pieceOf(inputs[i], at, pieceBytes_));
          rounds_.receive(members_[i], {row, result.size()});
          row += rowBytes(longest);
        }
      }
      const auto use = [&](Messages arrivals) {
        folder_.foldInto(result, own_, pieceOf(inputs[own_], at, pieceBytes_), arrivals);
      };
      rounds_.runInPlace(std::cref(use));
    }
  }

 private:
  int64_t rowBytes(int64_t longest) const {
    return std::min(pieceBytes_, roundUp(longest, kSliceAlignment));
  }

  Rounds& rounds_;
  std::span<const int> members_;
  size_t own_;
  Folder folder_;
  int64_t pieceBytes_;
};

// Each rank folds its node's inputs for the ranks whose proxy it is, its *clients*, and sends them
// the results. Clients take *turns*: a node's first ones, then its second ones, and so on.
void reduceScatterOverNodes(Rounds& rounds, Fold fold, std::span<const Bytes> inputs,
                            Bytes output) {
  const Nodes& nodes = rounds.nodes();
  const int here = nodes.of(rounds.rank());
  const std::span<const int> members = nodes.members(here);
  std::vector<std::vector<int>> turns;  // a client for each member, or -1
  std::vector<size_t> clients(rounds.size());
  for (int client = 0; client < rounds.size(); ++client) {
    const int proxy = nodes.proxy(here, client);
    turns.resize(std::max(turns.size(), ++clients[proxy]), std::vector(members.size(), -1));
    turns[clients[proxy] - 1][std::ranges::find(members, proxy) - members.begin()] = client;
  }

  const int64_t longest = longestOf(inputs);
  const int64_t pieceBytes =
      std::min(pieceBytesFor(nodes.count()), roundUp(longest, kSliceAlignment));
  const int64_t rows = std::ssize(turns) + nodes.count() - 1;
  NodeScatter inNode(rounds, fold);
  std::byte* scratch =
      rounds.context().flat.reserve(rows * pieceBytes + inNode.scratchBytes(pieceBytes));
  Folder folder(fold, nodes.count());
  std::vector<Bytes> parts(members.size());
  rounds.agree();  // nodes differ in their rounds
  for (int64_t at = 0; at < longest; at += pieceBytes) {
    std::byte* row = scratch;
    std::vector<std::pair<int, Bytes>> partials;
    for (const std::vector<int>& turn : turns) {
      Bytes partial;
      for (size_t i = 0; i < members.size(); ++i) {
        parts[i] = turn[i] < 0 ? Bytes() : pieceOf(inputs[turn[i]], at, pieceBytes);
        if (members[i] == rounds.rank() && turn[i] >= 0) {
          partial = partials.emplace_back(turn[i], Bytes(row, parts[i].size())).second;
        }
      }
      inNode.run(parts, partial, scratch + rows * pieceBytes);
      row += pieceBytes;
    }
    for (const auto& [client, partial] : partials) {
      rounds.send(client, partial);
      if (client == rounds.rank()) {
        folder.set(here, partial.data());
      }
    }
    const Bytes result = pieceOf(output, at, pieceBytes);
    for (int node = 0; node < nodes.count(); ++node) {
      folder.weigh(node, nodes.members(node).size());
      if (node != here) {
        rounds.receive(nodes.proxy(node, rounds.rank()), {row, result.size()});
        folder.set(node, row);
        row += pieceBytes;
      }
    }
    rounds.run();
    folder.foldInto(result);
  }
}

std::vector<Bytes> slicesOf(Bytes whole, int count) {
  std::vector<Bytes> slices(count);
  for (int i = 0; i < count; ++i) {
    slices[i] = sliceOf(whole, i, count);
  }
  return slices;
}

}  // namespace

void reduceScatter(Rounds& rounds, Fold fold, std::span<const Bytes> inputs, Bytes output) {
  if (rounds.nodes().count() > 1) {
    reduceScatterOverNodes(rounds, fold, inputs, output);
  } else {
    NodeScatter inNode(rounds, fold);
    inNode.run(inputs, output,
               rounds.context().flat.reserve(inNode.scratchBytes(longestOf(inputs))));
  }
  rounds.agree();  // even if all is empty
}

void reduce(Rounds& rounds, Fold fold, Bytes bytes, int root) {
  const int rank = rounds.rank();
  std::vector<Bytes> toRoot(rounds.size());
  if (rounds.size() <= 2 || std::ssize(bytes) <= kFewestPieceBytes) {
    toRoot[root] = bytes;
    reduceScatter(rounds, fold, toRoot, rank == root ? bytes : Bytes());
    return;
  }
  // The root alone would read all inputs, so each rank folds a slice and the root gathers these.
  rounds.agree();  // which uses the inbox
  const int64_t stepBytes = kRoundBytes / 4 * rounds.size();
  for (int64_t at = 0; at < std::ssize(bytes); at += stepBytes) {
    const std::vector<Bytes> slices = slicesOf(pieceOf(bytes, at, stepBytes), rounds.size());
    toRoot[root] = slices[rank];
    if (rank != root) {
      toRoot[root] = {rounds.context().inbox.reserve(std::ssize(slices[rank])),
                      slices[rank].size()};
    }
    reduceScatter(rounds, fold, slices, toRoot[root]);
    allToAll(rounds, toRoot, rank == root ? slices : std::vector<Bytes>(rounds.size()));
  }
}

void allReduce(Rounds& rounds, const Payload& payload, const Reduction& reduction) {
  const bool isPlain = reduction.op != Op::Adasum && payload.layers().size() == 1 &&
                       reduction.prescale == 1 && reduction.postscale == 1;
  // The schedule would take stages of kMaxInputs, and round after each.
  if (isPlain && rounds.nodes().count() == 1 && rounds.size() > kMaxInputs) {
    const Bytes bytes(payload.layers()[0].own, payload.bytes(payload.size()));
    const std::vector<Bytes> slices = slicesOf(bytes, rounds.size());
    reduceScatter(rounds, {payload.dtype(), reduction.op}, slices, slices[rounds.rank()]);
    allGather(rounds, {&slices[rounds.rank()], 1}, slices);
  } else {
    rounds.reduceBySchedule(payload, reduction);
  }
}

Payload payloadOf(DType dtype, Bytes bytes) {
  Payload payload(dtype);
  payload.addLayer(bytes.data(), std::ssize(bytes) / sizeOf(dtype));
  return payload;
}

}  // namespace adasum
