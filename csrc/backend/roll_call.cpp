#include "backend/roll_call.h"

#include <map>
#include <sstream>
#include <thread>

#include "collectives/ranks.h"

namespace adasum {
namespace {

using namespace std::chrono_literals;

constexpr auto kGrace = 2s;
constexpr auto kPeriod = 50ms;
constexpr auto kLate = 500ms;
constexpr const char* kKey = "roll_call";

// One line for each rank: its number, the milliseconds that it waited, and what for.
std::string collect(c10d::Store& store, const std::string& own, int size) {
  std::string lines;
  try {
    store.append(kKey, std::vector<uint8_t>(own.begin(), own.end()));
    for (const auto deadline = Clock::now() + kGrace;; std::this_thread::sleep_for(kPeriod)) {
      lines = store.get_to_str(kKey);
      if (std::ranges::count(lines, '\n') == size || Clock::now() >= deadline) {
        break;
      }
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its host may be the lost rank
  }
  return lines;
}

std::string summarize(const std::string& lines, int size) {
  std::map<int, std::string> titles;
  std::map<int64_t, int> rankByWait;
  std::istringstream stream(lines);
  int rank = 0;
  for (int64_t waited = 0; stream >> rank >> waited >> std::ws;) {
    std::getline(stream, titles[rank]);
    rankByWait[waited] = rank;
  }
  if (titles.empty()) {
    return "";
  }
  std::vector<int> missing;
  std::map<std::string, std::vector<int>> ranksIn;
  for (int i = 0; i < size; ++i) {
    (titles.contains(i) ? ranksIn[titles[i]] : missing).push_back(i);
  }
  if (!missing.empty()) {
    return "Missing: " + listRanks(missing) + " (did not arrive, or died). ";
  }
  if (ranksIn.size() > 1) {
    return "Ranks were in different calls: " + listByRanks(ranksIn) + ". ";
  }
  const auto& [shortest, last] = *rankByWait.begin();
  const bool late = std::chrono::milliseconds(rankByWait.rbegin()->first - shortest) > kLate;
  return late ? "The last to arrive was " + listRanks({last}) + ". " : "";
}

}  // namespace

// On a thread that can be left behind, because a store on a stopped rank never answers.
std::string RollCall::ask(std::function<std::string(c10d::Store&)> question) {
  if (unanswered_.valid() && unanswered_.wait_for(0s) != std::future_status::ready) {
    return "";
  }
  std::packaged_task<std::string()> task([store = store_, question = std::move(question)] {
    try {
      return question(*store);
    } catch (const std::exception&) {
      return std::string();
    }
  });
  unanswered_ = task.get_future();
  std::thread thread(std::move(task));
  if (unanswered_.wait_for(2 * kGrace) != std::future_status::ready) {
    thread.detach();
    return "";
  }
  thread.join();
  return unanswered_.get();
}

std::string RollCall::afterFailure(const Operation& failed) {
  const auto waited =
      std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - failed.started());
  return ask([size = size_, own = c10::str(rank_, " ", waited.count(), " ", failed.title(), "\n")](
                 c10d::Store& store) { return summarize(collect(store, own, size), size); });
}

void RollCall::announce(uint64_t sequence) {
  ask([key = c10::str("reached/", rank_), sequence](c10d::Store& store) {
    store.set(key, std::to_string(sequence));
    return std::string();
  });
}

std::string RollCall::whoLacks(uint64_t sequence) {
  return ask([size = size_, sequence](c10d::Store& store) {
    std::vector<int> missing;
    for (int rank = 0; rank < size; ++rank) {
      const std::string key = c10::str("reached/", rank);
      if (!store.check({key}) || std::stoull(store.get_to_str(key)) < sequence) {
        missing.push_back(rank);
      }
    }
    return missing.empty() ? "All ranks have made the call. "
                           : "Missing: " + listRanks(missing) + ". ";
  });
}

}  // namespace adasum
