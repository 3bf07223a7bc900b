#include "backend/roll_call.h"

#include <future>
#include <map>
#include <sstream>
#include <thread>

#include "collectives/ranks.h"

namespace adasum {
namespace {

using namespace std::chrono_literals;

constexpr auto kGrace = 2s;
constexpr auto kPeriod = 50ms;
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
  return "The last to arrive was " + listRanks({rankByWait.begin()->second}) + ". ";
}

}  // namespace

std::string callRoll(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                     const Operation& failed) {
  const auto waited =
      std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - failed.started());
  // On a thread that can be left behind, because a store on a stopped rank never answers.
  std::packaged_task<std::string()> task(
      [store, size, own = c10::str(rank, " ", waited.count(), " ", failed.title(), "\n")] {
        return collect(*store, own, size);
      });
  auto lines = task.get_future();
  std::thread thread(std::move(task));
  if (lines.wait_for(2 * kGrace) != std::future_status::ready) {
    thread.detach();
    return "";
  }
  thread.join();
  return summarize(lines.get(), size);
}

}  // namespace adasum
