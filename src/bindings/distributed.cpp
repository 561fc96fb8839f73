#include "bindings/distributed.h"

#include <pybind11/stl.h>

#include "engine/distributed/agreement.h"
#include "engine/sharding.h"

namespace rankone::bindings {
namespace {

using engine::distributed::Collectives;
using engine::distributed::Sharding;

Sharding sharding_from(std::shared_ptr<Collectives> ranks, std::vector<int64_t> sizes,
                       const std::vector<std::vector<std::pair<int64_t, int64_t>>>& boxes,
                       bool is_flat) {
  const int rank = ranks->rank();
  Sharding sharding{std::move(ranks), {}, std::move(sizes), rank, is_flat};
  for (const auto& box : boxes) {
    auto& ranges = sharding.boxes.emplace_back();
    for (const auto& [first, count] : box) ranges.push_back({first, count});
  }
  return sharding;
}

/// With an `error`, this only tells the other ranks of it: Python raises it.
void check_agreement(Collectives& ranks, at::Device device, std::vector<std::string> facts,
                     const std::optional<std::string>& error) {
  struct Told : std::runtime_error {
    using runtime_error::runtime_error;
  };
  try {
    engine::distributed::check_agreement(ranks, device, std::move(facts),
                                         error ? std::make_exception_ptr(Told(*error)) : nullptr);
  } catch (const Told&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

void define_distributed(py::module_& module) {
  using namespace py::literals;
  py::class_<Collectives, std::shared_ptr<Collectives>>(module, "Ranks", py::module_local())
      .def(py::init(&engine::distributed::collectives_named), "group_name"_a)
      .def("check_agreement", &bindings::check_agreement, "device"_a, "facts"_a, "error"_a,
           py::call_guard<py::gil_scoped_release>())
      .def_readwrite("on_host", &Collectives::on_host)
      .def("counts", [](const Collectives& ranks) {
        const auto& [bytes_sent, collectives, matrices, flops] = ranks.counts;
        return std::tuple(bytes_sent, collectives, matrices, flops);
      });
  py::class_<Sharding, std::shared_ptr<Sharding>>(module, "Sharding", py::module_local())
      .def(py::init(&sharding_from), "ranks"_a, "sizes"_a, "boxes"_a, "is_flat"_a);
}

}  // namespace rankone::bindings
