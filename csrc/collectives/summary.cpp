#include "collectives/summary.h"

#include <algorithm>
#include <vector>

namespace adasum {

void allReduceSummary(Context& context, std::span<const int> ranks, const Summary& summary) {
  Transport& transport = context.transport;
  const int64_t position = std::ranges::find(ranks, transport.rank()) - ranks.begin();
  const auto rest = ranks.subspan(position / kMaxInputs * kMaxInputs);
  const auto block = rest.first(std::min<size_t>(kMaxInputs, rest.size()));
  const bool oneRound = block.size() == ranks.size();

  if (!oneRound && transport.rank() != block[0]) {
    const Message leader{block[0], summary.value, summary.bytes};
    transport.exchange({&leader, 1}, {});
    transport.exchange({}, {&leader, 1});
    return;
  }

  std::vector<Message> outgoing;
  std::vector<Message> incoming;
  for (int64_t i = 0; i < std::ssize(block); ++i) {
    std::byte* slot = summary.slots + i * summary.bytes;
    if (block[i] != transport.rank()) {
      outgoing.push_back({block[i], summary.value, summary.bytes});
      incoming.push_back({block[i], slot, summary.bytes});
    } else if (slot != summary.value) {
      context.device.copy(std::array{Copy{slot, summary.value, summary.bytes}});
    }
  }
  transport.exchange(oneRound ? Messages(outgoing) : Messages(), incoming);
  summary.merge(static_cast<int>(block.size()));

  if (!oneRound) {
    std::vector<int> leaders;
    for (size_t i = 0; i < ranks.size(); i += kMaxInputs) {
      leaders.push_back(ranks[i]);
    }
    allReduceSummary(context, leaders, summary);
    transport.exchange(outgoing, {});
  }
}

}  // namespace adasum
