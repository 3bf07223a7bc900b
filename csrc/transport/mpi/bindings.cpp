// torch_adasum._mpi, a module of its own so that only those who ask for MPI load it.
#include <torch/csrc/utils/pybind.h>

#include "transport/mpi/mpi_transport.h"

namespace adasum {
namespace {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

std::pair<int, int> start() {
  startMpi();
  std::pair<int, int> place;
  checkMpi(MPI_Comm_rank(MPI_COMM_WORLD, &place.first));
  checkMpi(MPI_Comm_size(MPI_COMM_WORLD, &place.second));
  return place;
}

std::string libraryVersion() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  checkMpi(MPI_Get_library_version(text.data(), &length));
  return text.data();
}

std::vector<std::string> allGather(std::string text) {
  constexpr int kLength = 512;
  TORCH_CHECK(text.size() < kLength, "adasum: this host's name is too long");
  text.resize(kLength);
  std::vector<std::array<char, kLength>> all(start().second);
  checkMpi(
      MPI_Allgather(text.data(), kLength, MPI_CHAR, all.data(), kLength, MPI_CHAR, MPI_COMM_WORLD));
  std::vector<std::string> texts(all.size());
  std::ranges::transform(all, texts.begin(), [](const auto& each) { return each.data(); });
  return texts;
}

std::shared_ptr<Transport> connect(const std::vector<int>& worldRanks, int tag) {
  return std::make_shared<MpiTransport>(std::make_shared<Communicator>(worldRanks, tag));
}

}  // namespace

PYBIND11_MODULE(_mpi, module) {
  py::module_::import("torch_adasum._C");
  module.def("library_version", libraryVersion);
  module.def("start", start, WithoutGil());
  module.def("all_gather", allGather, WithoutGil());
  module.def("connect", connect, WithoutGil());
}

}  // namespace adasum
