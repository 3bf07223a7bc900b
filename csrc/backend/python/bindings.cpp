// torch_adasum._C, which is private to the Python package.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/comm.hpp>

#include "backend/c10d/backend.h"
#include "backend/c10d/batch_work.h"
#include "backend/c10d/lazy_views.h"
#include "backend/python/comm_hook.h"
#include "backend/python/gradient_norms.h"
#include "backend/python/gradient_watch.h"
#include "backend/python/gradients.h"
#include "backend/python/kernel_probe.h"
#include "backend/python/recorded_calls.h"
#include "backend/tensors/checksum.h"
#include "backend/tensors/nonzero.h"
#include "transport/gloo/gloo_transport.h"
#include "transport/shared_memory/memory_file.h"
#include "transport/shared_memory/shared_memory_transport.h"
#include "transport/sockets/socket_transport.h"

namespace adasum {
namespace {

namespace py = pybind11;
using namespace pybind11::literals;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Torch's own binding of exception() cannot return one to Python.
py::object exceptionOf(const c10d::Work& work) {
  std::exception_ptr error;
  {
    const py::gil_scoped_release released;
    error = work.exception();
  }
  if (!error) {
    return py::none();
  }
  torch::translate_exception_to_python(error);
  return py::error_already_set().value();
}

template <class T>
T argument(py::handle value, const char* requirement) {
  try {
    return value.cast<T>();
  } catch (const std::runtime_error&) {
    C10_THROW_ERROR(TypeError,
                    c10::str("adasum: ", requirement, ", not ", std::string(py::repr(value))));
  }
}

Tensors tensorsIn(py::handle items) {
  TORCH_CHECK_TYPE(!THPVariable_Check(items.ptr()),
                   "adasum: grouped_all_reduce takes a list of tensors; pass [tensor]");
  Tensors tensors;
  tensors.reserve(py::len_hint(items));
  for (const py::handle item : items) {
    TORCH_CHECK_TYPE(THPVariable_Check(item.ptr()), "adasum: item ", tensors.size(), " is ",
                     py::type::handle_of(item).attr("__name__").cast<std::string>(),
                     ", not a tensor");
    tensors.push_back(THPVariable_Unpack(item.ptr()));
  }
  return tensors;
}

// Converts the arguments itself, so that the backend hears of every call that is refused.
WorkPtr groupedAllReduce(Backend& backend, py::handle items, py::handle op, py::handle prescale,
                         py::handle postscale, bool awaited) {
  Tensors tensors;
  GroupedOptions options{.awaited = awaited};
  try {
    tensors = tensorsIn(items);
    options.op = argument<c10d::ReduceOp>(op, "op must be torch_adasum.ADASUM or a dist.ReduceOp");
    options.prescale = argument<double>(prescale, "prescale_factor must be a number");
    options.postscale = argument<double>(postscale, "postscale_factor must be a number");
  } catch (...) {
    const py::gil_scoped_release released;
    backend.refuse(tensors, std::current_exception());
  }
  const py::gil_scoped_release released;
  return backend.groupedAllReduce(std::move(tensors), std::move(options));
}

// Torch's own methods would each drop the GIL and take it again.
std::tuple<Tensors, bool, bool> describeBucket(const c10d::GradBucket& bucket) {
  return {bucket.getParameters(), bucket.getBuffer().is_sparse(), bucket.getIndex() == 0};
}

std::tuple<int, double, double> latenessOf(const Backend& backend) {
  const auto [late, secondsLost] = backend.lateness();
  return {late.rank, late.rank < 0 ? 0 : late.waited / late.elapsed, secondsLost};
}

template <class T>
void bindWork(py::module_& module, const char* name) {
  py::class_<T, c10d::Work, c10::intrusive_ptr<T>>(module, name).def("exception", &exceptionOf);
}

std::shared_ptr<Transport> withSegment(std::shared_ptr<BackgroundTransport> remote,
                                       std::shared_ptr<SharedSegment> segment,
                                       std::vector<int> neighbours) {
  if (!segment) {
    return remote;
  }
  return std::make_shared<SharedMemoryTransport>(std::move(segment), std::move(neighbours),
                                                 std::move(remote), copyBytes);
}

void bindTransports(py::module_& module) {
  const py::class_<Transport, std::shared_ptr<Transport>> transport(module, "Transport");
  py::class_<SharedSegment, std::shared_ptr<SharedSegment>>(module, "SharedSegment")
      .def(py::init<int, int, int, double>(), "file"_a, "local_rank"_a, "local_size"_a,
           "cpu_quota"_a);
  module.def("memory_file", [](const std::string& name) {
    const int file = createMemoryFile(name.c_str());
    return file >= 0 ? file
                     : throw std::system_error(errno, std::generic_category(), "memfd_create");
  });
  module.def("gloo_transport", [](BackendPtr gloo, std::shared_ptr<SharedSegment> segment,
                                  std::vector<int> neighbours) {
    return withSegment(std::make_shared<GlooTransport>(std::move(gloo)), std::move(segment),
                       std::move(neighbours));
  });
  py::class_<Switchboard, std::shared_ptr<Switchboard>>(module, "Switchboard")
      .def(py::init<std::string>(), "host"_a)
      .def_property_readonly("address", &Switchboard::address);
  module.def(
      "socket_transport",
      [](std::shared_ptr<Switchboard> switchboard, int rank,
         std::vector<Switchboard::Address> addresses, std::chrono::milliseconds timeout,
         std::shared_ptr<SharedSegment> segment, std::vector<int> neighbours) {
        return withSegment(std::make_shared<SocketTransport>(std::move(switchboard), rank,
                                                             std::move(addresses), timeout),
                           std::move(segment), std::move(neighbours));
      },
      WithoutGil());
}

void bindGradientNorms(py::module_& module) {
  py::class_<GradientNorms>(module, "GradientNorms")
      .def(py::init())
      .def("add_layer", &GradientNorms::addLayer)
      .def("take",
           [](GradientNorms& norms, const std::vector<size_t>& layers, const at::Tensor& table,
              const std::vector<size_t>& added) {
             TORCH_INTERNAL_ASSERT(table.is_cpu() && table.is_contiguous());
             norms.take(layers, {table.const_data_ptr<double>(), size_t(table.numel())}, added);
           })
      .def("forget", &GradientNorms::forget)
      .def("measure", [](const GradientNorms& norms, std::vector<size_t> layers, int inputs) {
        const Measured found = norms.measure(std::move(layers), inputs);
        return py::make_tuple(found.stretch, found.correlation, found.passes, found.isFinite,
                              found.agreeing, found.agreements, found.cutPosition, found.cutShare);
      });
}

void bindGradientWatch(py::module_& module) {
  py::class_<GradientWatch>(module, "GradientWatch")
      .def(py::init())
      .def("note_reduced", &GradientWatch::noteReduced)
      .def("watch", &GradientWatch::watch)
      .def("note_adding", &GradientWatch::noteAdding)
      .def("is_any_uncopied", &GradientWatch::isAnyUncopied)
      .def("take_uncopied", &GradientWatch::takeUncopied)
      .def("review_all", &GradientWatch::reviewAll)
      .def("unreduced", &GradientWatch::unreduced);
}

void bindBackend(py::module_& module) {
  py::enum_<Algorithm>(module, "Algorithm")
      .value("tree", Algorithm::Tree)
      .value("ring", Algorithm::Ring)
      .value("hierarchical", Algorithm::Hierarchical);

  py::class_<NcclOptions>(module, "NcclOptions")
      .def(py::init<std::string, bool>(), "config"_a, "urgent_streams"_a);

  py::class_<Membership>(module, "Membership")
      .def(py::init([](std::string name, std::vector<int> globalRanks,
                       c10::intrusive_ptr<c10d::Store> store, const std::optional<BackendPtr>& gloo,
                       std::shared_ptr<Transport> transport, std::optional<NcclOptions> nccl,
                       Membership::Split split, std::vector<int> nodeOfRank,
                       std::chrono::milliseconds timeout, Algorithm algorithm, bool blockingWait,
                       bool watchdog, bool namesMissing, std::string whyNoCuda) {
             Accelerator accelerator = cudaAccelerator();
             accelerator.whyNoKernels = std::move(whyNoCuda);
             return Membership{.label = {std::move(name), std::move(globalRanks)},
                               .store = std::move(store),
                               .gloo = gloo.value_or(nullptr),
                               .transport = std::move(transport),
                               .nccl = std::move(nccl),
                               .split = std::move(split),
                               .accelerator = std::move(accelerator),
                               .nodeOfRank = std::move(nodeOfRank),
                               .timeout = timeout,
                               .algorithm = algorithm,
                               .blockingWait = blockingWait,
                               .watchdog = watchdog,
                               .namesMissing = namesMissing};
           }),
           py::kw_only(), "name"_a, "global_ranks"_a, "store"_a, "gloo"_a, "transport"_a, "nccl"_a,
           "split"_a, "node_of_rank"_a, "timeout"_a, "algorithm"_a, "blocking_wait"_a, "watchdog"_a,
           "names_missing"_a, "why_no_cuda"_a);

  py::enum_<MeshRule>(module, "MeshRule")
      .value("ADASUM", MeshRule::Adasum)
      .value("GUARDED", MeshRule::Guarded)
      .value("MEAN", MeshRule::Mean);
  py::class_<Mesh, std::shared_ptr<Mesh>>(module, "Mesh")
      .def(py::init<int, const std::vector<std::vector<int>>&, int, int, MeshRule>(), "rank"_a,
           "dp_groups"_a, "shards"_a, "block"_a, "rule"_a = MeshRule::Adasum);

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init<Membership>())
      .def(py::init<int, int, std::chrono::milliseconds>())
      .def("grouped_all_reduce", &groupedAllReduce, "tensors"_a, "op"_a, "prescale"_a = 1.0,
           "postscale"_a = 1.0, "awaited"_a = false)
      .def("reduce_gradients", &reduceGradients)
      // Torch calls this on ranks outside a new group. Subgroups connect by themselves.
      .def("perform_nocolor_split", [](Backend&, const py::object&) {})
      .def("scratch_bytes", &Backend::scratchBytes, WithoutGil())
      .def("lateness", &latenessOf)
      .def("throw_if_unusable", &Backend::throwIfUnusable, WithoutGil())
      .def("confirm_calls", &Backend::confirmCalls, WithoutGil())
      .def("close", &Backend::close, WithoutGil())
      .def("allow_reconfigure", &Backend::allowReconfigure)
      .def("disband", &Backend::disband, WithoutGil())
      .def("replace", &Backend::replace, WithoutGil())
      .def_property_readonly("uses_sockets", &Backend::usesSockets)
      .def_property_readonly("closed", &Backend::closed)
      .def_property_readonly("destroyed", &Backend::destroyed)
      .def_property_readonly("options", &Backend::getBackendOptions);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::module_::import("torch.distributed");
  noteMainThread();
  takeLazyViews();
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(std::current_exception());
    }
  });

  bindWork<Work>(module, "Work");
  bindWork<BatchWork>(module, "BatchWork");
  bindTransports(module);
  bindGradientNorms(module);
  bindGradientWatch(module);
  py::class_<NormTables>(module, "NormTables").def(py::init());
  bindBackend(module);
  module.def("describe_bucket", &describeBucket);
  module.def("register_comm_hook", &registerCommHook);
  module.def("insight", &insight);
  module.def("checksums", &checksums, "tensors"_a, "copies"_a, WithoutGil());
  module.def("are_nonzero", &areNonzero, "tensors"_a);
  module.def("recorded_calls", &recordedCalls);
  module.def("forget_recorded_calls", [] { FlightRecorder::ofProcess().clear(); });
  module.def("instruction_set", [] { return fastestLoops().name; });

  py::class_<KernelProbe>(module, "KernelProbe")
      .def(py::init<Tensors, const std::vector<int64_t>&, const std::string&>(), "inputs"_a,
           "layers"_a, "instruction_set"_a = fastestLoops().name)
      .def("dot_products", &KernelProbe::dotProducts)
      .def("weighted_sum", &KernelProbe::weightedSum);
}

}  // namespace adasum
