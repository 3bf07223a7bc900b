// Ctrl-C in our waits.
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/engine.h>

#include <csignal>

#include "backend/engine/interpreter.h"
#include "common/failure.h"

namespace adasum {
namespace {

namespace py = pybind11;

std::atomic<unsigned long> mainThread = 0;
std::atomic<Clock::time_point> interruptedAt = Clock::time_point::min();
thread_local int openScopes = 0;

// Python shows signals to its main thread alone, and that sleeps in backward() while autograd's
// thread for a GPU runs the hooks. So during a long wait, that thread borrows the signal.
class BorrowedSignal {
 public:
  bool held() const { return held_; }

  // Only one thread can have it.
  void borrow() {
    if (!held_ && !lent_.exchange(true)) {
      struct sigaction ours{};
      ours.sa_handler = [](int) { pressed_ = true; };
      sigaction(SIGINT, &ours, &pythons_);
      held_ = true;
    }
  }

  bool takePress() const { return held_ && pressed_.exchange(false); }

  void giveBack() {
    if (std::exchange(held_, false)) {
      sigaction(SIGINT, &pythons_, nullptr);
      if (pressed_.exchange(false)) {
        PyErr_SetInterrupt();
      }
      lent_ = false;
    }
  }

 private:
  static inline std::atomic<bool> lent_ = false;
  static inline std::atomic<bool> pressed_ = false;
  bool held_ = false;
  struct sigaction pythons_{};
};

thread_local BorrowedSignal borrowed;

bool ctrlCHasItsUsualMeaning() {
  const auto signal = py::module_::import("signal");
  return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
}

// Only Ctrl-C with its usual meaning ends a wait. Other handlers, which may make calls of their
// own, run after it, as they do on the stock backends.
void raiseKeyboardInterrupt() {
  if (PyThread_get_thread_ident() == mainThread) {
    const py::gil_scoped_acquire gil;
    if (PyOS_InterruptOccurred() == 0) {
      return;
    }
    if (!ctrlCHasItsUsualMeaning()) {
      PyErr_SetInterrupt();  // asking has cleared it
      return;
    }
  } else if (!borrowed.takePress()) {
    if (!borrowed.held() && InterruptibleScope::isOpen() &&
        torch::autograd::get_current_graph_task_id() != -1) {
      if (const py::gil_scoped_acquire gil; ctrlCHasItsUsualMeaning()) {
        borrowed.borrow();
      }
    }
    return;
  }
  const py::gil_scoped_acquire gil;
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  throw py::error_already_set();
}

// The exception that is being handled, or else the uncaught one that is ending the program.
py::object pendingException() {
  const auto sys = py::module_::import("sys");
  if (py::object error = py::tuple(sys.attr("exc_info")())[1]; !error.is_none()) {
    return error;
  }
  // In a notebook an uncaught one is long past, unless the interpreter is now ending.
  const auto main = py::module_::import("threading").attr("main_thread")();
  return main.attr("is_alive")().cast<bool>() ? py::none()
                                              : py::getattr(sys, "last_value", py::none());
}

}  // namespace

Unwinding unwinding() {
  const py::gil_scoped_acquire gil;
  const py::object error = pendingException();
  if (error.is_none() ||
      (py::isinstance(error, PyExc_SystemExit) && !py::bool_(error.attr("code")))) {
    return Unwinding::No;
  }
  return py::isinstance(error, PyExc_KeyboardInterrupt) ? Unwinding::CtrlC : Unwinding::Error;
}

void noteMainThread() {
  mainThread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
}

void interruptWait() {
  try {
    raiseKeyboardInterrupt();
  } catch (...) {
    interruptedAt = Clock::now();
    throw;
  }
}

void interruptCall() {
  try {
    interruptWait();
  } catch (...) {
    throw Error({.kind = Failure::Kind::Interrupted, .original = std::current_exception()});
  }
}

Clock::time_point lastInterrupt() {
  return interruptedAt;
}

InterruptibleScope::InterruptibleScope() {
  ++openScopes;
}

InterruptibleScope::~InterruptibleScope() {
  if (--openScopes == 0) {
    borrowed.giveBack();
  }
}

bool InterruptibleScope::isOpen() {
  return openScopes > 0;
}

void withoutGil(const std::function<void()>& wait) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check() != 0) {
    released.emplace();
  }
  wait();
}

}  // namespace adasum
