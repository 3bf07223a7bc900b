#include "backend/python/gradient_watch.h"

#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

namespace adasum {
namespace {

namespace py = pybind11;

GradientWatch::Id idOf(py::handle object) {
  return reinterpret_cast<GradientWatch::Id>(object.ptr());
}

}  // namespace

class GradientWatch::Hook final : public torch::autograd::FunctionPreHook {
 public:
  Hook(std::shared_ptr<State> state, Id id, py::object hook)
      : state_(std::move(state)),
        flags_(state_->flags.at(id)),
        hook_(hook.release().ptr(), getPyInterpreter()) {}

  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& gradients) override {
    flags_.reduced = false;
    // In this order, since reviews begin before the uncopied are taken.
    if (flags_.uncopied || state_->reviewsAll) {
      const py::gil_scoped_acquire gil;
      py::handle(hook_.ptr(getPyInterpreter()))(py::none());
    }
    return gradients;
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& arguments) const override {
    arguments.add_pre_hook(c10::SafePyObject(hook_));
  }

 private:
  std::shared_ptr<State> state_;
  Flags& flags_;
  c10::SafePyObject hook_;  // which any thread may release
};

py::list GradientWatch::noteReduced(const py::list& parameters) {
  py::list unwatched;
  for (const py::handle each : parameters) {
    Flags& flags = state_->flags[idOf(each)];
    flags.reduced = true;
    if (!flags.uncopied.exchange(true)) {
      state_->uncopied.push_back(idOf(each));
    }
    if (!flags.watched) {
      unwatched.append(each);
    }
  }
  return unwatched;
}

void GradientWatch::watch(py::handle parameter, py::object beforeAdding) {
  const auto node = torch::autograd::impl::grad_accumulator(THPVariable_Unpack(parameter.ptr()));
  TORCH_INTERNAL_ASSERT(node);
  node->add_pre_hook(std::make_unique<Hook>(state_, idOf(parameter), std::move(beforeAdding)));
  state_->flags.at(idOf(parameter)).watched = true;
}

void GradientWatch::noteAdding(Id id) {
  state_->flags.at(id).reduced = false;
}

const GradientWatch::Flags* GradientWatch::find(Id id) const {
  const auto found = state_->flags.find(id);
  return found != state_->flags.end() ? &found->second : nullptr;
}

bool GradientWatch::isAnyUncopied(const py::list& parameters) const {
  return !state_->uncopied.empty() &&
         std::any_of(parameters.begin(), parameters.end(), [this](py::handle each) {
           const Flags* flags = find(idOf(each));
           return flags != nullptr && flags->uncopied;
         });
}

std::vector<GradientWatch::Id> GradientWatch::takeUncopied() {
  for (const Id id : state_->uncopied) {
    state_->flags.at(id).uncopied = false;
  }
  return std::exchange(state_->uncopied, {});
}

std::vector<GradientWatch::Id> GradientWatch::unreduced(const py::iterable& ids) const {
  std::vector<Id> found;
  for (const py::handle each : ids) {
    const auto id = each.cast<Id>();
    if (const Flags* flags = find(id); flags == nullptr || !flags->reduced) {
      found.push_back(id);
    }
  }
  return found;
}

}  // namespace adasum
