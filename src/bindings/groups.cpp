#include "bindings/groups.h"

#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/settings.h"
#include "engine/distributed/step.h"
#include "engine/observe.h"
#include "engine/sharding.h"
#include "engine/state.h"
#include "presets/settings.h"

namespace rankone::bindings {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

/// Wrappers keep things of their own in a weight's state, and users write `state["step"] = 0`.
void read_state(const py::dict& state, const engine::Group& group, engine::Weight& weight) {
  for (const auto [key, value] : state) {
    if (!py::isinstance<py::str>(key) || value.is_none()) continue;
    const auto name = py::cast<std::string_view>(key);
    if (THPVariable_Check(value.ptr())) {
      weight.state.emplace(name, THPVariable_Unpack(value.ptr()));
    } else if (name == "step") {
      throw py::type_error(c10::str("the step count of ", weight.name, " must be a tensor, but is ",
                                    std::string(py::repr(value))));
    }
  }
  if (!weight.state.contains("step") && !weight.state.contains(group.momentum_name)) {
    weight.state.clear();
  }
}

class Groups {
 public:
  using States = std::map<int64_t, engine::State>;

  /// With `is_for_a_step`, an error waits for `step`, which tells the other ranks of it.
  Groups(const std::vector<std::pair<py::dict, py::list>>& groups, bool is_for_a_step)
      : defers_errors_(is_for_a_step) {
    groups_.reserve(groups.size());
    for (const auto& [values, weights] : groups) add(values, weights);
    for_each_weight([&](const engine::Group& /*group*/, const engine::Weight& weight) {
      if (weight.state.empty()) stateless_.push_back(&weight);
    });
  }

  void note_agreement() const { engine::distributed::note_agreement(groups_); }

  void check_not_flattened(const py::function& was_a_vector) {
    attempt([&] {
      for (const engine::Group& group : groups_) {
        presets::check_not_flattened(group, [&](const engine::Weight& weight) {
          return py::cast<bool>(was_a_vector(weight.index));
        });
      }
    });
  }

  void check() const {
    for (const engine::Group& group : groups_) engine::distributed::check_group(group);
  }

  void step(const OptionalTensor& scale, const OptionalTensor& found_inf) {
    engine::distributed::step(
        groups_, {scale.value_or(at::Tensor()), found_inf.value_or(at::Tensor())}, refusal_);
    has_stepped_ = true;
  }

  /// The state that a step had to create, unless it was refused.
  States created() const {
    States states;
    if (!has_stepped_) return states;
    for (const engine::Weight* weight : stateless_) {
      if (!weight->state.empty()) states[weight->index] = weight->state;
    }
    return states;
  }

  /// For each weight, the names in its state, and whether each is sharded as the weight is.
  auto declared() {
    std::map<int64_t, std::map<std::string, bool>> names;
    for_each_weight([&](const engine::Group& group, const engine::Weight& weight) {
      for (const auto& entry : engine::declare_state(group, weight))
        names[weight.index][entry.name] = entry.is_sharded;
    });
    return names;
  }

  States new_state() {
    States states;
    for_each_weight([&](const engine::Group& group, const engine::Weight& weight) {
      states[weight.index] = engine::new_state(group, weight);
    });
    return states;
  }

  /// Checked copies of the state that was given, which is a checkpoint's.
  States load_state() {
    States states;
    for_each_weight([&](const engine::Group& group, engine::Weight& weight) {
      if (weight.state.empty()) return;
      states[weight.index] = weight.state = engine::load_state(group, weight, weight.state);
    });
    return states;
  }

  std::vector<engine::Observation> observe(const OptionalTensor& scale) {
    return engine::observe(groups_, {scale.value_or(at::Tensor()), {}});
  }

  double lyapunov_excess() { return engine::lyapunov_excess(groups_); }

 private:
  template <class Function>
  void attempt(const Function& function) {
    try {
      function();
    } catch (const std::exception&) {
      if (!defers_errors_) throw;
      if (!refusal_) refusal_ = std::current_exception();
    }
  }

  void add(const py::dict& values, const py::list& weights) {
    engine::Group& group = groups_.emplace_back();
    attempt([&] {
      at::Tensor device_lr;
      const auto settings =
          read_settings(py::cast<std::string>(values["optimizer"]), values, &device_lr);
      group = presets::to_engine(settings);
      group.device_lr = std::move(device_lr);
      const bool is_on_ranks = !weights.empty() && py::len(weights[0]) > 4;
      if (is_on_ranks) group.description = presets::describe(settings);
    });
    group.weights.reserve(weights.size());
    for (const py::handle item : weights) {
      const auto parts = py::cast<py::tuple>(item);
      const auto param = py::cast<at::Tensor>(parts[2]);
      engine::Weight& weight = group.weights.emplace_back(engine::Weight{
          py::cast<std::string>(parts[0]), py::cast<int64_t>(parts[1]), param, param.grad()});
      if (!parts[3].is_none()) attempt([&] { read_state(parts[3], group, weight); });
      if (parts.size() == 4) continue;
      weight.grad = py::cast<OptionalTensor>(parts[4]).value_or(at::Tensor());
      weight.sharding = py::cast<std::shared_ptr<engine::distributed::Sharding>>(parts[5]);
    }
  }

  template <class Function>
  void for_each_weight(const Function& function) {
    for (engine::Group& group : groups_) {
      for (engine::Weight& weight : group.weights) function(group, weight);
    }
  }

  std::vector<engine::Group> groups_;
  std::vector<const engine::Weight*> stateless_;
  bool defers_errors_;
  std::exception_ptr refusal_;
  bool has_stepped_ = false;
};

py::list observe(Groups& groups, const OptionalTensor& scale) {
  using namespace py::literals;
  std::vector<engine::Observation> observations;
  {
    const py::gil_scoped_release release;
    observations = groups.observe(scale);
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

}  // namespace

void define_groups(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> release;
  py::class_<Groups>(module, "Groups", py::module_local())
      .def(py::init<std::vector<std::pair<py::dict, py::list>>, bool>(), py::arg("groups"),
           py::arg("is_for_a_step") = false)
      .def("note_agreement", &Groups::note_agreement)
      .def("check_not_flattened", &Groups::check_not_flattened)
      .def("check", &Groups::check)
      .def("step", &Groups::step, release)
      .def("created", &Groups::created)
      .def("declared", &Groups::declared)
      .def("new_state", &Groups::new_state)
      .def("load_state", &Groups::load_state)
      .def("observe", observe)
      .def("lyapunov_excess", &Groups::lyapunov_excess, release);
}

}  // namespace rankone::bindings
