// What tests ask of the simulation, through simulated_gpu.py.
#include <cstdlib>
#include <iostream>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <utility>

#include "simulator.h"

namespace simulated {
namespace {

struct Control {
  std::mutex mutex;
  std::map<std::string, int64_t> counts;
  std::set<std::string> failing;
};

// Here and elsewhere, state is never destroyed, since streams outlive main().
Control& control() {
  static auto& instance = *new Control;
  return instance;
}

}  // namespace

void count(const std::string& what, int64_t by) {
  const std::scoped_lock lock(control().mutex);
  control().counts[what] += by;
}

bool toldToFail(const std::string& call) {
  const std::scoped_lock lock(control().mutex);
  return control().failing.erase(call) > 0;
}

void fault(const std::string& what) {
  std::cerr << "simulated GPU: " + what + "\n";
  std::abort();
}

int setting(const char* name, int unset, int least, int most) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  std::istringstream stream(text != nullptr && *text != 0 ? text : std::to_string(unset));
  int value = 0;
  if (std::string rest; !(stream >> value) || stream >> rest || value < least || value > most) {
    fault(std::string(name) + " must be a whole number from " + std::to_string(least) + " to " +
          std::to_string(most));
  }
  return value;
}

extern "C" {

const char* simulatedTakeCounts() {
  thread_local std::string lines;
  const std::scoped_lock lock(control().mutex);
  lines.clear();
  for (const auto& [what, number] : std::exchange(control().counts, {})) {
    lines += what + "=" + std::to_string(number) + "\n";
  }
  return lines.c_str();
}

void simulatedFailNext(const char* call) {
  const std::scoped_lock lock(control().mutex);
  control().failing.insert(call);
}
}

}  // namespace simulated
