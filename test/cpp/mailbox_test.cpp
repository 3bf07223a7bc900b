#include <latch>
#include <random>

#include "support/catch.h"
#include "support/host.h"
#include "support/thread_network.h"

namespace adasum::test {

TEST_CASE("messages of any size arrive by tag and in order, however they are posted and awaited") {
  const int seed = GENERATE(range(0, 12));
  constexpr int kRanks = 3;
  constexpr int kTags = 4;
  constexpr int kMessages = 24;  // for each ordered pair
  const auto lengthOf = [&](int from, int to, int number) {
    std::minstd_rand random(1 + seed + 100 * (number + kMessages * (from * kRanks + to)));
    random.discard(2);
    return static_cast<int64_t>(random() % (size_t{1} << random() % 20));
  };
  const Host host(kRanks, seed % 3 == 0 ? 100000 : SharedSegment::kBytesPerRank);
  std::atomic<int> right = 0;
  ThreadNetwork(kRanks).run([&](Transport& inner) {
    const int rank = inner.rank();
    const auto transport = host.join(inner);
    const auto mailbox = transport->makeMessenger(std::chrono::seconds(60));
    std::mt19937 random(seed * kRanks + rank);
    // A lane is a peer, a direction and a tag. Messages keep their order only inside one.
    std::vector<int> lanes;
    for (int lane = 0; lane < kRanks * 2 * kTags; ++lane) {
      lanes.insert(lanes.end(), lane / (2 * kTags) != rank ? kMessages / kTags : 0, lane);
    }
    std::ranges::shuffle(lanes, random);
    std::map<int, int> posted;
    std::deque<Memory> memory;
    std::latch unfinished(std::ssize(lanes));
    for (const int lane : lanes) {
      const int peer = lane / (2 * kTags);
      const bool sends = lane / kTags % 2 == 0;
      const int number = posted[lane]++ * kTags + lane % kTags;
      const int64_t length = sends ? lengthOf(rank, peer, number) : lengthOf(peer, rank, number);
      // A receive may be longer than its message.
      const auto bytes = memory.emplace_back(length + (sends ? 0 : 1), random() % 3 == 0).bytes();
      const auto value = static_cast<std::byte>(1 + number + kMessages * (sends ? rank : peer));
      std::ranges::fill(bytes, sends ? value : std::byte());
      const auto done = [&, bytes, value, length](int, const std::exception_ptr& error) {
        right += !error && std::ranges::count(bytes, value) == length ? 1 : 0;
        unfinished.count_down();
      };
      mailbox->post({{peer, bytes.data(), std::ssize(bytes)}, lane % kTags, sends, done});
      if (random() % 8 == 0) {
        mailbox->help([] { return false; }, peer, Clock::now() + std::chrono::microseconds(200));
      }
    }
    unfinished.wait();
    mailbox->join();
  });
  REQUIRE(right == 2 * kRanks * (kRanks - 1) * kMessages);
}

namespace {

// Two ranks that one thread moves by hand.
struct Matchers {
  Matcher matcherOf(int rank) {
    segments[rank]->allocateOnce();
    return {*segments[rank], copyBytes};
  }

  void add(bool outgoing, const Memory& memory) {
    const Message message{outgoing ? 1 : 0, memory.bytes().data(), std::ssize(memory.bytes())};
    (outgoing ? sender : receiver)
        .add(std::make_unique<Matcher::Entry>(Matcher::Entry{{message, 0, outgoing, {}}}));
  }

  const Host host{2, 6 << 20};
  std::array<std::shared_ptr<SharedSegment>, 2> segments{host.segment(0), host.segment(1)};
  Matcher sender = matcherOf(0);
  Matcher receiver = matcherOf(1);
};

}  // namespace

TEST_CASE("a long message arrives while its sender is busy") {
  Matchers ranks;
  const Memory sent(1 << 20, /*inHeap=*/true);
  const Memory received(1 << 20, /*inHeap=*/false);
  std::ranges::fill(sent.bytes(), std::byte{7});
  ranks.add(/*outgoing=*/true, sent);
  ranks.sender.advance();
  ranks.add(/*outgoing=*/false, received);
  while (ranks.receiver.advance()) {
  }
  REQUIRE(ranks.receiver.takeEnded().size() == 1);
  REQUIRE(std::ranges::equal(received.bytes(), sent.bytes()));
  REQUIRE(ranks.sender.takeEnded().empty());
  ranks.sender.advance();
  REQUIRE(ranks.sender.takeEnded().size() == 1);
}

TEST_CASE("after a failure no later message starts, lest it be taken for an earlier one") {
  Matchers ranks;
  const Memory sent(8, /*inHeap=*/false);
  ranks.sender.failAll({Failure::Kind::Disconnected});
  ranks.add(/*outgoing=*/true, sent);
  ranks.sender.advance();
  REQUIRE(ranks.sender.takeEnded().at(0)->error != nullptr);
  REQUIRE_FALSE(ranks.receiver.hasNews());
}

}  // namespace adasum::test
