#include "backend/python/recorded_calls.h"

#include <torch/csrc/utils/pybind.h>

#include "backend/monitor/flight_recorder.h"

namespace adasum {

pybind11::tuple recordedCalls() {
  using namespace pybind11::literals;
  using Outcome = FlightRecorder::Outcome;
  const auto [dropped, entries] = FlightRecorder::ofProcess().dump();
  const std::chrono::nanoseconds clockStart =
      std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
  std::map<const GroupLabel*, pybind11::tuple> groups;
  pybind11::list calls;
  for (const FlightRecorder::Entry& entry : entries) {
    const GroupLabel* group = entry.group.get();
    if (!groups.contains(group)) {
      groups[group] = pybind11::make_tuple(group->name, group->globalRanks);
    }
    calls.append(pybind11::dict(
        "group"_a = groups[group], "call"_a = entry.call, "sequence"_a = entry.sequence,
        "inputs"_a = entry.tensors.inputElements, "outputs"_a = entry.tensors.outputElements,
        "dtype"_a = c10::toString(entry.tensors.dtype),
        "started_ns"_a = (clockStart + entry.started.time_since_epoch()).count(),
        "timeout_ms"_a = entry.timeout.count(), "ended"_a = entry.outcome != Outcome::Unfinished,
        "succeeded"_a = entry.outcome == Outcome::Succeeded));
  }
  return pybind11::make_tuple(dropped, calls);
}

}  // namespace adasum
