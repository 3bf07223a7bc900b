#include "backend/monitor/rank_status.h"

#include <map>
#include <set>
#include <sstream>
#include <thread>

#include "common/helper_thread.h"

namespace adasum {
namespace {

using namespace std::chrono_literals;

constexpr auto kGrace = 2s;
constexpr auto kGraceOnceOver = 500ms;
constexpr auto kPeriod = 50ms;
constexpr auto kLate = 500ms;
constexpr const char* kKey = "failed";
constexpr const char* kOverKey = "diagnosed";
constexpr const char* kRefusalKey = "refused";
constexpr const char* kElsewhere = "another group";  // in place of a call's title
constexpr int kEveryone = -1;

// One line for each rank: its number, the milliseconds that it waited, how many ranks it suspects
// and which, and what it waited for. Throws if the store goes meanwhile, since the lines so far
// would then blame ranks that were about to report.
std::string collect(c10d::Store& store, const std::string& own, int size) {
  store.append(kKey, std::vector<uint8_t>(own.begin(), own.end()));
  for (const auto begin = Clock::now();; std::this_thread::sleep_for(kPeriod)) {
    const auto waited = Clock::now() - begin;
    const bool over = waited >= kGrace || (waited >= kGraceOnceOver && store.check({kOverKey}));
    std::string lines = store.get_to_str(kKey);
    if (over || std::ranges::count(lines, '\n') == size) {
      store.set(kOverKey, "");
      return lines;
    }
  }
}

Diagnosis summarize(const std::string& lines, int size) {
  std::map<int, std::string> titles;
  std::map<int64_t, int> rankByWait;
  std::istringstream stream(lines);
  std::set<int> suspects;
  int rank = 0;
  int count = 0;
  for (int64_t waited = 0; stream >> rank >> waited >> count;) {
    for (int suspect = 0; count-- > 0 && stream >> suspect;) {
      suspects.insert(suspect);
    }
    std::getline(stream >> std::ws, titles[rank]);
    rankByWait[waited] = rank;
  }
  if (titles.empty()) {
    return {};
  }
  std::vector<int> missing;
  RanksByValue ranksIn;
  for (int i = 0; i < size; ++i) {
    (titles.contains(i) ? ranksIn[titles[i]] : missing).push_back(i);
  }
  const bool allReported = missing.empty();
  if (!suspects.contains(kEveryone)) {
    std::erase_if(missing, [&](int absent) { return !suspects.contains(absent); });
  }
  if (missing.empty() && ranksIn.contains(kElsewhere)) {
    return {.failedElsewhere = ranksIn[kElsewhere]};
  }
  if (!allReported) {
    return {.missing = missing};
  }
  if (ranksIn.size() > 1) {
    return {.differentCalls = ranksIn};
  }
  const auto& [shortest, last] = *rankByWait.begin();
  const bool late = std::chrono::milliseconds(rankByWait.rbegin()->first - shortest) > kLate;
  return {.lastToArrive = late ? std::optional(last) : std::nullopt};
}

}  // namespace

// On a thread that can be left behind, because a store on a stopped rank never answers.
template <class Answer>
Answer RankStatus::ask(std::function<Answer(c10d::Store&)> question) const {
  if (*stuck_) {
    return {};
  }
  const auto answer = std::make_shared<Answer>();
  const auto over = std::make_shared<std::atomic<bool>>();
  const auto call = [store = store_, question = std::move(question), answer, over, stuck = stuck_] {
    try {
      *answer = question(*store);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): no answer is one too
    }
    *over = true;
    *stuck = false;
  };
  const auto justAnswered = [&] {
    *stuck_ = true;
    if (*over) {
      *stuck_ = false;
    }
    return over->load();
  };
  try {
    return runOnHelper(call, 2 * kGrace, justAnswered) ? *answer : Answer{};
  } catch (const std::runtime_error&) {  // no thread to ask on
    return {};
  }
}

Diagnosis RankStatus::diagnose(const Operation& failed, const Failure& failure,
                               const std::vector<int>& suspects) const {
  const auto waited =
      std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - failed.started());
  const std::vector<int> listed =
      std::ssize(suspects) == size_ - 1 ? std::vector{kEveryone} : suspects;
  const bool elsewhere = failure.kind == Failure::Kind::OtherGroupFailed;
  const std::string own =
      c10::str(rank_, " ", waited.count(), " ", listed.size(), " ", c10::Join(" ", listed), " ",
               elsewhere ? kElsewhere : titleOf(failed.id()), "\n");
  return ask<Diagnosis>([size = size_, own](c10d::Store& store) {
    return summarize(collect(store, own, size), size);
  });
}

void RankStatus::publishProgress(uint64_t sequence) const {
  ask<bool>([key = c10::str("reached/", rank_), sequence](c10d::Store& store) {
    store.set(key, std::to_string(sequence));
    return true;
  });
}

void RankStatus::publishExit(Exit exit) const {
  ask<bool>([key = c10::str("left/", rank_), exit](c10d::Store& store) {
    store.set(key, c10::str(exit.collectives, " ", exit.isClean));
    return store.check({key});  // a set alone may still be on its way
  });
}

RankStatus::Exit RankStatus::exitOf(int peer) const {
  return ask<Exit>([key = c10::str("left/", peer)](c10d::Store& store) {
    Exit exit;
    if (store.check({key})) {
      std::istringstream(store.get_to_str(key)) >> exit.collectives >> exit.isClean;
    }
    return exit;
  });
}

void RankStatus::publishRefusal(uint64_t sequence) const {
  ask<bool>([note = c10::str(sequence, " ", rank_)](c10d::Store& store) {
    store.set(kRefusalKey, note);
    return true;
  });
}

RankStatus::Refusal RankStatus::lastRefusal() const {
  return ask<Refusal>([](c10d::Store& store) {
    Refusal refusal;
    if (store.check({kRefusalKey})) {
      std::istringstream(store.get_to_str(kRefusalKey)) >> refusal.sequence >> refusal.rank;
    }
    return refusal;
  });
}

std::optional<std::vector<int>> RankStatus::ranksBehind(uint64_t sequence) const {
  return ask<std::optional<std::vector<int>>>([size = size_, sequence](c10d::Store& store) {
    std::vector<int> missing;
    for (int rank = 0; rank < size; ++rank) {
      const std::string key = c10::str("reached/", rank);
      if (!store.check({key}) || std::stoull(store.get_to_str(key)) < sequence) {
        missing.push_back(rank);
      }
    }
    return missing;
  });
}

}  // namespace adasum
