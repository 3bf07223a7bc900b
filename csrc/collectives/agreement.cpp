#include "collectives/agreement.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <sstream>

#include "collectives/summary.h"

namespace adasum {
namespace {

// Keeps an attached payload aligned.
constexpr int64_t kHeaderBytes = 64;

struct Vote {
  uint64_t hash;
  uint64_t dissent = 0;

  void merge(const Vote& other) { dissent |= other.dissent | (hash ^ other.hash); }
};

template <class T>
Message messageOf(int peer, T* data, size_t count = 1) {
  return {peer, reinterpret_cast<std::byte*>(data), static_cast<int64_t>(count * sizeof(T))};
}

std::vector<std::string> allGatherText(Transport& transport, std::string text) {
  std::vector<std::string> texts(transport.size());
  std::vector<size_t> lengths(transport.size(), text.size());
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; peer < transport.size(); ++peer) {
    if (peer != transport.rank()) {
      sends.push_back(messageOf(peer, &lengths[transport.rank()]));
      receives.push_back(messageOf(peer, &lengths[peer]));
    }
  }
  transport.exchange(sends, receives);
  for (size_t i = 0; i < sends.size(); ++i) {
    const int peer = sends[i].peer;
    texts[peer].resize(lengths[peer]);
    sends[i] = messageOf(peer, text.data(), text.size());
    receives[i] = messageOf(peer, texts[peer].data(), lengths[peer]);
  }
  transport.exchange(sends, receives);
  texts[transport.rank()] = std::move(text);
  return texts;
}

[[noreturn]] void explain(Transport& transport, const Signature& signature) {
  const std::vector<Fact> facts = signature.describe();
  std::string values;
  for (const Fact& fact : facts) {
    values += fact.value + '\n';
  }
  std::vector<std::istringstream> lines;
  for (const std::string& text : allGatherText(transport, values)) {
    lines.emplace_back(text);
  }
  for (const Fact& fact : facts) {
    RanksByValue ranksWith;
    for (int rank = 0; rank < transport.size(); ++rank) {
      std::string value;
      std::getline(lines[rank], value);
      ranksWith[value].push_back(rank);
    }
    if (ranksWith.size() > 1) {
      throw Error({.kind = Failure::Kind::Disagreement, .detail = fact.name, .values = ranksWith});
    }
  }
  throw Error({Failure::Kind::Disagreement});
}

}  // namespace

Arrivals agreeDirectly(Context& context, const Signature& signature, const Payload* attached) {
  Transport& transport = context.transport;
  const int peers = transport.size() - 1;
  const int64_t slotBytes =
      kHeaderBytes + roundUp(kAttachedBytes / std::max(peers, 1), kHeaderBytes);
  std::byte* slots = context.inbox.reserve(transport.size() * slotBytes);

  Message outgoing{0, slots + transport.rank() * slotBytes, sizeof(signature.hash)};
  std::memcpy(outgoing.data, &signature.hash, sizeof(signature.hash));
  if (attached != nullptr) {
    std::memset(outgoing.data + outgoing.bytes, 0, kHeaderBytes - outgoing.bytes);
    std::vector<Copy> copies;
    attached->gather({0, attached->size()}, outgoing.data + kHeaderBytes, copies);
    context.device.copy(copies);
    outgoing.bytes = kHeaderBytes + attached->bytes(attached->size());
  }
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; peer < transport.size(); ++peer) {
    if (peer != transport.rank()) {
      sends.push_back({peer, outgoing.data, outgoing.bytes});
      receives.push_back({peer, slots + peer * slotBytes, slotBytes});
    }
  }
  transport.exchange(sends, receives);

  Arrivals arrivals{};
  for (const Message& message : receives) {
    if (std::memcmp(message.data, &signature.hash, sizeof(signature.hash)) != 0) {
      explain(transport, signature);
    }
    arrivals[message.peer] = message.data + kHeaderBytes;
  }
  return arrivals;
}

void agreeByTree(Context& context, const Signature& signature) {
  std::vector<int> ranks(context.transport.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  Vote vote{signature.hash};
  std::array<Vote, kMaxInputs> votes{};
  allReduceSummary(context, ranks,
                   {reinterpret_cast<std::byte*>(&vote), sizeof(vote),
                    reinterpret_cast<std::byte*>(votes.data()), [&](int count) {
                      for (int i = 0; i < count; ++i) {
                        vote.merge(votes[i]);
                      }
                    }});
  if (vote.dissent != 0) {
    explain(context.transport, signature);
  }
}

void agreeOnRing(Context& context, const Signature& signature) {
  Transport& transport = context.transport;
  const int ranks = transport.size();
  Vote vote{signature.hash};
  for (int step = 1; step < ranks; ++step) {
    Vote heard{0};
    transport.exchange(std::array{messageOf((transport.rank() + 1) % ranks, &vote)},
                       std::array{messageOf((transport.rank() + ranks - 1) % ranks, &heard)});
    vote.merge(heard);
  }
  if (vote.dissent != 0) {
    explain(transport, signature);
  }
}

}  // namespace adasum
