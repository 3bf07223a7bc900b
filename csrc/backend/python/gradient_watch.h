#pragma once

#include <pybind11/pybind11.h>

#include <atomic>
#include <memory>
#include <unordered_map>
#include <vector>

namespace adasum {

// Follows what each parameter's gradient holds, for _reduction/accumulation.py. Its hooks take the
// GIL only where Python has something to copy or to review. Parameters are known by Python's id.
class GradientWatch {
 public:
  using Id = uintptr_t;

  // Returns those that are not watched yet.
  pybind11::list noteReduced(const pybind11::list& parameters);
  // `beforeAdding` is a pre-hook for its node. It is called if the gradient is uncopied, while all
  // are reviewed, and always under compiled autograd.
  void watch(pybind11::handle parameter, pybind11::object beforeAdding);
  void noteAdding(Id id);

  // A gradient is *uncopied* from its reduction until takeUncopied().
  bool isAnyUncopied(const pybind11::list& parameters) const;
  std::vector<Id> takeUncopied();
  void reviewAll(bool on) { state_->reviewsAll = on; }

  // Those that have had no reduction, or an addition since.
  std::vector<Id> unreduced(const pybind11::iterable& ids) const;

 private:
  class Hook;
  struct Flags {
    bool watched = false;
    std::atomic<bool> reduced = false;
    std::atomic<bool> uncopied = false;
  };
  struct State {
    std::atomic<bool> reviewsAll = false;
    std::unordered_map<Id, Flags> flags;  // under the GIL, but a hook keeps its entry's address
    std::vector<Id> uncopied;             // under the GIL
  };

  const Flags* find(Id id) const;

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace adasum
