#include <pybind11/stl.h>
#include <rankone/basis.h>
#include <rankone/build_info.h>
#include <torch/csrc/Exceptions.h>

#include "bases/bases.h"
#include "bindings/distributed.h"
#include "bindings/potentials.h"
#include "bindings/routing.h"
#include "bindings/settings.h"
#include "engine/distributed/sharding.h"
#include "engine/distributed/step.h"
#include "engine/observe.h"
#include "potentials/matrix.h"

namespace rankone::bindings {
namespace {

at::Tensor tensor_or_undefined(py::handle value) {
  return value.is_none() ? at::Tensor() : py::cast<at::Tensor>(value);
}

/// Users write to the state, as in `state["step"] = 0`.
at::Tensor state_from(py::handle value, const char* what, py::handle name) {
  try {
    return tensor_or_undefined(value);
  } catch (const py::cast_error&) {
    throw py::type_error(c10::str("the ", what, " of ", py::cast<std::string>(name),
                                  " must be a tensor, but is ", std::string(py::repr(value))));
  }
}

/// From (settings, rules, slots).
engine::Group group_from(py::handle description) {
  const auto parts = py::cast<py::tuple>(description);
  engine::Group group = read_group(parts[0], parts[1]);
  group.weights.reserve(py::len(parts[2]));
  for (const py::handle item : parts[2]) {
    const auto slot = py::cast<py::tuple>(item);
    const auto weight = py::cast<at::Tensor>(slot[2]);
    group.weights.push_back({.name = py::cast<std::string>(slot[0]),
                             .index = py::cast<int64_t>(slot[1]),
                             .param = weight,
                             .grad = weight.grad()});
    for (const auto& [key, what, at] : {std::tuple("step", "step count", 3),
                                        {"momentum_buffer", "momentum", 4},
                                        {"exp_avg_sq", "second moment", 5}}) {
      if (!slot[at].is_none())
        group.weights.back().state[key] = state_from(slot[at], what, slot[0]);
    }
    if (slot.size() > 6) {
      group.weights.back().grad = tensor_or_undefined(slot[6]);
      group.weights.back().sharding =
          py::cast<std::shared_ptr<engine::distributed::Sharding>>(slot[7]);
    }
  }
  return group;
}

std::vector<engine::Group> groups_from(const py::sequence& descriptions) {
  std::vector<engine::Group> groups;
  for (const py::handle description : descriptions) groups.push_back(group_from(description));
  return groups;
}

py::list step(const py::sequence& descriptions, py::handle grad_scale, py::handle found_inf) {
  std::vector<engine::Group> groups = groups_from(descriptions);
  std::vector<const engine::Weight*> stateless;
  for (const engine::Group& group : groups) {
    for (const engine::Weight& slot : group.weights) {
      if (slot.state.empty()) stateless.push_back(&slot);
    }
  }
  const engine::LossScale scale{tensor_or_undefined(grad_scale), tensor_or_undefined(found_inf)};
  {
    const py::gil_scoped_release release;
    engine::distributed::step(groups, scale);
  }
  py::list created;
  for (const engine::Weight* slot : stateless) {
    if (!slot->state.empty()) {
      engine::State state = slot->state;
      created.append(py::make_tuple(slot->index, state["step"], state["momentum_buffer"],
                                    state["exp_avg_sq"]));
    }
  }
  return created;
}

py::list observe(const py::sequence& descriptions, py::handle grad_scale) {
  using namespace py::literals;
  std::vector<engine::Group> groups = groups_from(descriptions);
  const engine::LossScale scale{tensor_or_undefined(grad_scale), {}};
  std::vector<engine::Observation> observations;
  {
    const py::gil_scoped_release release;
    observations = engine::observe(groups, scale);
  }
  py::list records;
  for (const engine::Observation& seen : observations) {
    records.append(py::dict("name"_a = seen.name, "potential"_a = seen.potential,
                            "constraint"_a = seen.constraint, "fenchel_gap"_a = seen.fenchel_gap,
                            "gamma"_a = seen.gamma, "delta"_a = seen.delta,
                            "basis_variation"_a = seen.basis_variation));
  }
  return records;
}

double lyapunov_excess(const py::sequence& descriptions) {
  std::vector<engine::Group> groups = groups_from(descriptions);
  const py::gil_scoped_release release;
  return engine::lyapunov_excess(groups);
}

at::Tensor hadamard(const at::Tensor& x, int64_t seed, int64_t step, int64_t index, int64_t block,
                    bool inverse) {
  potentials::check_matrix(x, "hadamard");
  const at::Tensor keys = bases::keys(seed, Draws::single({step, index, block}, x.device()));
  const at::Tensor batch = x.detach().clone(at::MemoryFormat::Contiguous).unsqueeze(0);
  (inverse ? bases::hadamard_back_ : bases::hadamard_forward_)(batch, keys);
  return batch.squeeze(0);
}

py::dict build_info_dict() {
  using namespace py::literals;
  const BuildInfo info = build_info();
  return py::dict(
      "version"_a = info.version, "torch"_a = info.torch_version, "isa"_a = info.isa,
      "threads"_a = info.threads,
      "cuda"_a = info.cuda.empty() ? std::nullopt : std::optional(info.cuda),
      "why_no_cuda"_a = info.cuda.empty() ? std::optional(info.why_no_cuda) : std::nullopt);
}

void define(py::module_& module) {
  using namespace py::literals;
  // Gives c10's errors their Python types, whichever pybind11 torch itself was built with.
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(std::current_exception());
    }
  });

  module.def("step", step, "groups"_a, "grad_scale"_a, "found_inf"_a);
  module.def(
      "check_group", [](py::handle group) { engine::distributed::check_group(group_from(group)); },
      "group"_a);
  module.def("observe", observe, "groups"_a, "grad_scale"_a);
  module.def("lyapunov_excess", lyapunov_excess, "groups"_a);
  define_potentials(module);
  define_routing(module);
  module.def(
      "orthogonalize",
      [](const at::Tensor& m, const py::dict& settings) {
        const NewtonSchulzOptions options = read_newton_schulz(settings);
        const py::gil_scoped_release release;
        return orthogonalize(m, options);
      },
      "m"_a, "settings"_a);
  module.def(
      "draw_basis",
      [](std::string_view basis, int64_t size, int64_t seed, int64_t step, int64_t index,
         int64_t block, at::ScalarType dtype, at::Device device) {
        return draw_basis(basis_from_name(basis), size, seed, {step, index, block},
                          at::TensorOptions(dtype).device(device));
      },
      "basis"_a, "size"_a, "seed"_a, "step"_a, "index"_a, "block"_a, "dtype"_a, "device"_a);
  module.def("hadamard", hadamard, "x"_a, "seed"_a, "step"_a, "index"_a, "block"_a, "inverse"_a);
  module.def("build_info", build_info_dict);
  define_distributed(module);
}

}  // namespace
}  // namespace rankone::bindings

PYBIND11_MODULE(_C, module) { rankone::bindings::define(module); }
