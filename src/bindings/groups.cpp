#include "bindings/groups.h"

#include <ATen/core/grad_mode.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "bindings/settings.h"
#include "engine/distributed/connections.h"
#include "engine/distributed/first_error.h"
#include "engine/distributed/step.h"
#include "engine/observe.h"
#include "engine/sharding.h"
#include "engine/state.h"
#include "presets/rates.h"

namespace rankone::bindings {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

/// Wrappers keep things of their own in a weight's state, and users write `state["step"] = 0`.
void read_state(const py::dict& state, engine::Weight& weight) {
  for (const auto [key, value] : state) {
    if (!py::isinstance<py::str>(key) || value.is_none()) continue;
    const auto name = py::cast<std::string_view>(key);
    if (THPVariable_Check(value.ptr())) {
      if (name != "_route") weight.state.emplace(name, THPVariable_Unpack(value.ptr()));
    } else if (name == "step") {
      throw py::type_error(c10::str("the step count of ", weight.name, " must be a tensor, but is ",
                                    std::string(py::repr(value))));
    }
  }
}

/// One of the user's groups, as python/rankone/_optimizer/engine.py packs it.
struct Packed {
  explicit Packed(const py::tuple& parts)
      : values(parts[0]),
        device_lr(parts[1]),
        names(parts[2]),
        params(parts[3]),
        states(parts[4]),
        routes(parts[5]),
        grads(parts[6]),
        shardings(parts[7]) {}

  py::dict values;
  py::object device_lr;
  py::list names, params, states;
  py::list routes;            ///< Any beyond the weights' are of weights that other ranks step.
  py::list grads, shardings;  ///< Empty in a single process.
};

class Groups {
 public:
  using States = std::map<int64_t, engine::State>;

  /// With `defers_errors`, an error waits for `step`, which tells the other ranks of it. With
  /// `reads_rates`, those on a device are fetched.
  Groups(const std::string& optimizer, const py::list& groups, bool defers_errors, bool reads_rates)
      : optimizer_(optimizer), refusal_(defers_errors) {
    const at::NoGradGuard no_grad;
    std::vector<presets::UserGroup> given;
    given.reserve(groups.size());
    int64_t index = 0;
    for (const py::handle group : groups) {
      given.push_back(read(Packed(py::cast<py::tuple>(group)), reads_rates, index));
    }
    made_ = presets::engine_groups(given, refusal_.is_kept() ? &refusal_.error : nullptr);
    for_each_weight([&](const engine::Group& group, engine::Weight& weight) {
      if (!weight.state.contains("step") && !weight.state.contains(group.momentum_name)) {
        weight.state.clear();
        stateless_.push_back(&weight);
      }
      has_gradient_ |= weight.grad.defined();
    });
  }

  void open_connections() const { engine::distributed::open_connections(made_.groups); }

  void check() const {
    for (const engine::Group& group : made_.groups) engine::distributed::check_group(group);
  }

  void step(const OptionalTensor& scale, const OptionalTensor& found_inf) {
    const at::NoGradGuard no_grad;
    const engine::LossScale loss_scale{scale.value_or(at::Tensor()),
                                       found_inf.value_or(at::Tensor())};
    engine::distributed::step(made_.groups, loss_scale, refusal_.error);
    has_stepped_ = !loss_scale.is_known_to_have_overflowed();
    if (has_stepped_) presets::take_back_peaks_if_skipped(made_, loss_scale.found_inf);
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

  /// Each group's highest rate so far, if the step has moved anything.
  py::list peaks() const {
    py::list peaks;
    if (!has_stepped_ || !has_gradient_) return peaks;
    for (const auto& [number, on_device] : made_.peaks) {
      peaks.append(on_device.defined()
                       ? py::cast(number > 0 ? on_device.clamp_min(number) : on_device)
                       : py::cast(number));
    }
    return peaks;
  }

  auto rates(const std::vector<std::pair<std::string, double>>& given) const {
    std::vector<presets::GroupLabel> labels;
    labels.reserve(given.size());
    for (const auto& [name, initial_lr] : given) labels.push_back({name, initial_lr});
    return presets::rates_of(presets::preset_named(optimizer_), made_, labels);
  }

  /// For each weight, its first rule's ratio to its group's `lr`.
  auto ratios() {
    std::map<int64_t, double> ratios;
    for_each_weight([&](const engine::Group& group, const engine::Weight& weight) {
      ratios[weight.index] = group.rules.front().lr_ratio;
    });
    return ratios;
  }

  /// The scales of int8 momentum, as a checkpoint holds them.
  States scales_to_save() {
    States states;
    for_each_weight([&](const engine::Group& group, const engine::Weight& weight) {
      const std::string name = engine::scales_name(group);
      if (weight.state.contains(name))
        states[weight.index][name] = engine::scales_to_save(group, weight);
    });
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
    return engine::observe(made_.groups, {scale.value_or(at::Tensor()), {}});
  }

  double lyapunov_excess() { return engine::lyapunov_excess(made_.groups); }

 private:
  presets::UserGroup read(const Packed& packed, bool reads_rates, int64_t& index) {
    presets::UserGroup group{presets::Settings(optimizer_)};
    group.is_on_ranks = !packed.shardings.empty();
    group.is_refused = true;
    refusal_.attempt([&] {
      group.settings =
          read_settings(optimizer_, packed.values, reads_rates ? nullptr : &group.device_lr,
                        reads_rates ? nullptr : &group.device_peak);
      if (!reads_rates && !packed.device_lr.is_none())
        group.device_lr = py::cast<at::Tensor>(packed.device_lr);
      group.is_refused = false;
    });
    const size_t count = packed.params.size();
    for (size_t i = count; i < packed.routes.size(); ++i) {
      group.elsewhere.push_back(py::cast<const routing::Route*>(packed.routes[i]));
      has_gradient_ = true;
    }
    group.members.reserve(count);
    for (size_t i = 0; i < count; ++i, ++index) {
      if (packed.params[i].is_none() || packed.routes[i].is_none()) continue;
      const auto param = py::cast<at::Tensor>(packed.params[i]);
      group.members.push_back({{py::cast<std::string>(packed.names[i]), index, param, param.grad()},
                               py::cast<const routing::Route*>(packed.routes[i])});
      engine::Weight& weight = group.members.back().weight;
      if (!packed.states[i].is_none())
        refusal_.attempt([&] { read_state(packed.states[i], weight); });
      if (!group.is_on_ranks) continue;
      weight.grad = py::cast<OptionalTensor>(packed.grads[i]).value_or(at::Tensor());
      weight.sharding =
          py::cast<std::shared_ptr<engine::distributed::Sharding>>(packed.shardings[i]);
    }
    return group;
  }

  template <class Function>
  void for_each_weight(const Function& function) {
    for (engine::Group& group : made_.groups) {
      for (engine::Weight& weight : group.weights) function(group, weight);
    }
  }

  std::string optimizer_;
  presets::EngineGroups made_;
  std::vector<const engine::Weight*> stateless_;
  engine::distributed::FirstError refusal_;
  bool has_gradient_ = false;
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
      .def(py::init<std::string, py::list, bool, bool>())
      .def("open_connections", &Groups::open_connections, release)
      .def("peaks", &Groups::peaks)
      .def("rates", &Groups::rates)
      .def("ratios", &Groups::ratios)
      .def("scales_to_save", &Groups::scales_to_save)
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
