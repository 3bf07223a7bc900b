#pragma once

#include <pybind11/pybind11.h>

namespace adasum {

// How many entries the flight recorder has dropped, and a dict for each that it holds.
pybind11::tuple recordedCalls();

}  // namespace adasum
