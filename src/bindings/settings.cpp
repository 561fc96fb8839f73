#include "bindings/settings.h"

#include <pybind11/stl.h>
#include <rankone/potentials.h>
#include <torch/csrc/autograd/python_variable.h>

#include "presets/groups.h"
#include "presets/rates.h"

namespace rankone::bindings {
namespace {

using presets::Kind;
using presets::Preset;
using presets::Settings;

std::string complaint(std::string_view key, std::string_view expected, py::handle value) {
  return c10::str(key, " must be ", expected, ", but got ", std::string(py::repr(value)));
}

template <class T>
T convert(py::handle value, std::string_view key, const char* expected) {
  py::detail::make_caster<T> caster;
  if (!caster.load(value, /*convert=*/true)) throw py::type_error(complaint(key, expected, value));
  return py::detail::cast_op<T>(std::move(caster));
}

c10::IValue coefficients_from(py::handle value, std::string_view key) {
  const auto given = convert<std::variant<Quintic, NewtonSchulzCoefficients>>(
      value, key, "a name, a triple or a list of triples");
  if (const auto* one = std::get_if<0>(&given)) return std::vector(one->begin(), one->end());
  Settings holder("");
  holder.set("", std::get<1>(given));
  return holder.find("");
}

c10::IValue value_from(py::handle value, std::string_view key, Kind kind) {
  using enum Kind;
  if (value.is_none() && kind == Sizes) return std::vector<int64_t>();
  if (value.is_none() && kind == Rules) return presets::Rules();
  switch (kind) {
    case Rate:
    case Fraction:
      return convert<double>(value, key, "a number or a one-element tensor");
    case Betas:
      return convert<std::tuple<double, double>>(value, key, "a pair of numbers");
    case Limit:
      return convert<std::optional<double>>(value, key, "a number or None");
    case Count:
      return convert<int64_t>(value, key, "a 64-bit integer");
    case Flag:
      return convert<bool>(value, key, "a bool");
    case OptionalFlag:
      return convert<std::optional<bool>>(value, key, "a bool or None");
    case Name:
      return convert<std::string>(value, key, "a name");
    case OptionalName:
      return convert<std::optional<std::string>>(value, key, "a name or None");
    case OptionalDtype:
      return convert<std::optional<at::ScalarType>>(value, key, "a torch.dtype or None");
    case Coefficients:
      return coefficients_from(value, key);
    case Sizes:
      return convert<std::vector<int64_t>>(value, key, "a sequence of integers");
    case Rules:
      break;
  }
  if (py::isinstance<py::str>(value)) return presets::Rules{py::cast<std::string>(value)};
  const auto rules = convert<presets::Rules>(value, key, "a name, or one a part");
  if (rules.empty()) throw py::value_error(complaint(key, "a name, or one a part", value));
  return rules;
}

py::object to_python(const c10::IValue& value, Kind kind) {
  if (value.isNone()) return py::none();
  if (kind == Kind::OptionalDtype) return py::cast(value.toScalarType());
  if (value.isBool()) return py::cast(value.toBool());
  if (value.isInt()) return py::cast(value.toInt());
  if (value.isDouble()) return py::cast(value.toDouble());
  if (value.isString()) return py::cast(value.toStringRef());
  py::list items;
  for (const auto& item :
       value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef()) {
    items.append(to_python(item, kind));
  }
  if (kind == Kind::Rules && items.size() == 1) return items[0];
  return py::tuple(items);
}

py::dict to_python(const presets::Values& values, const Preset& preset) {
  py::dict result;
  for (const auto& [key, value] : values)
    result[key.c_str()] = to_python(value, preset.all.at(key).kind);
  return result;
}

std::string_view key_of(py::handle key) {
  return py::isinstance<py::str>(key) ? py::cast<std::string_view>(key) : "";
}

presets::Values adam_values_from(py::handle nested, const Preset& preset,
                                 const std::string& role = "") {
  const bool takes_roles = role.empty() && !preset.adam_leads();
  const auto refuse = [&] {
    std::string keys = "a dict of some of lr";
    for (const auto& [key, option] : preset.adam.options) keys += ", " + key;
    for (const auto& [name, _] : presets::kRoles) keys += takes_roles ? c10::str(", ", name) : "";
    const std::string whose = preset.adam.name + (role.empty() ? "" : "'s " + role);
    return py::value_error(complaint(whose, keys, nested));
  };
  if (!py::isinstance<py::dict>(nested)) throw refuse();
  presets::Values values;
  for (const auto [handle, value] : py::cast<py::dict>(nested)) {
    const std::string key(key_of(handle));
    const auto is_key = [&](const auto& each) { return each.first == key; };
    if (takes_roles && std::ranges::any_of(presets::kRoles, is_key)) {
      values.merge(adam_values_from(value, preset, key));
      continue;
    }
    if (key != "lr" && key != "lr_ratio" && !preset.adam.options.contains(key)) throw refuse();
    const std::string path = role.empty() ? key : c10::str(role, '.', key);
    values[path] = value_from(value, preset.adam.name + "'s " + path, preset.all.at(key).kind);
  }
  return values;
}

std::shared_ptr<const Potential> potential_from(py::handle value) {
  if (py::isinstance<py::type>(value) || !py::hasattr(value, "_for_engine")) {
    throw py::type_error(
        complaint("potential", "an instance of rankone.potentials.Potential", value));
  }
  return py::cast<std::shared_ptr<Potential>>(value.attr("_for_engine")());
}

py::tuple complete_groups(const std::string& optimizer, const py::dict& own,
                          std::vector<std::pair<std::vector<routing::Facts>, py::dict>> groups,
                          bool is_whole_optimizer) {
  const Preset& preset = presets::preset_named(optimizer);
  Settings defaults = read_settings(optimizer, own);
  std::swap(defaults.adamw, defaults.adam_part);
  presets::check_defaults(defaults);
  std::vector<presets::GivenGroup> given;
  given.reserve(groups.size());
  for (auto& [facts, values] : groups)
    given.push_back({std::move(facts), read_settings(optimizer, values)});
  const auto made =
      presets::complete_groups(given, defaults, is_whole_optimizer, routing::Language::Python);

  py::list complete;
  for (const auto& [source, settings, routed] : made.groups) {
    const py::dict values = to_python(settings.given, preset);
    if (!settings.adam_part.empty())
      values[preset.adam.name.c_str()] = to_python(settings.adam_part, preset);
    if (settings.potential)
      values["potential"] = groups[source].second.attr("get")("potential", own["potential"]);
    py::list members;
    for (const auto& member : routed.members)
      members.append(py::make_tuple(member.position, member.reason));
    complete.append(py::make_tuple(source, values, members, routed.treatment.is_undecayed));
  }
  return py::make_tuple(complete, made.doubts);
}

auto rates(std::string_view optimizer,
           const std::vector<std::tuple<py::dict, std::string, double, int64_t>>& groups) {
  std::vector<presets::RatedGroup> rated;
  rated.reserve(groups.size());
  for (const auto& [values, name, initial_lr, steps] : groups) {
    rated.push_back({read_settings(optimizer, values), name, initial_lr, steps});
  }
  return presets::rates_of(rated);
}

py::dict describe_preset(std::string_view optimizer) {
  using namespace py::literals;
  const Preset& preset = presets::preset_named(optimizer);
  const py::dict defaults;
  py::set keys;
  py::set of_process;
  for (const auto& [key, option] : preset.all) {
    if (preset.arguments.contains(key))
      defaults[key.c_str()] = to_python(option.fallback, option.kind);
    if (option.is_of_process) of_process.add(key);
    keys.add(key);
  }
  keys.add(preset.adam.name);
  keys.attr("discard")("matrix_lr");  // Only the optimizer has one.
  if (preset.own.takes_potential) keys.add("potential");
  return py::dict("defaults"_a = defaults, "keys"_a = keys, "of_process"_a = of_process);
}

}  // namespace

Settings read_settings(std::string_view optimizer, const py::dict& values, at::Tensor* device_lr) {
  const Preset& preset = presets::preset_named(optimizer);
  Settings settings(optimizer);
  for (const auto [handle, value] : values) {
    const std::string_view key = key_of(handle);
    if (device_lr != nullptr && key == "lr" && THPVariable_Check(value.ptr())) {
      const auto lr = py::cast<at::Tensor>(value);
      if (!lr.is_cpu() && lr.numel() == 1) *device_lr = lr;
      if (device_lr->defined()) continue;
    }
    if (const auto option = preset.all.find(key); option != preset.all.end()) {
      settings.given.emplace(key, value_from(value, key, option->second.kind));
    } else if (key == preset.adam.name && !value.is_none()) {
      settings.adam_part = adam_values_from(value, preset);
    } else if (key == "potential" && preset.own.takes_potential && !value.is_none()) {
      settings.potential = potential_from(value);
    }
  }
  return settings;
}

NewtonSchulzOptions read_newton_schulz(const py::dict& values) {
  return presets::newton_schulz_of(read_settings("Muon", values));
}

std::shared_ptr<Potential> read_potential(std::string_view kind, const py::dict& values) {
  using namespace potentials;
  if (kind == "L1") return std::make_shared<L1>();
  if (kind == "Nuclear") return std::make_shared<Nuclear>(read_newton_schulz(values));
  if (kind == "SplitNuclear") {
    const auto blocks = read_settings("SNSU", values).get<int64_t>("blocks");
    return std::make_shared<SplitNuclear>(blocks, read_newton_schulz(values));
  }
  const Settings given = read_settings("ROBN", values);
  if (kind == "Frobenius") return std::make_shared<Frobenius>(given.get<double>("eps"));
  const Basis basis = basis_from_name(given.get<std::string>("basis"));
  const auto seed = given.get<int64_t>("seed");
  if (kind == "RowNorm") return std::make_shared<RowNorm>(basis, seed, given.get<double>("eps"));
  TORCH_INTERNAL_ASSERT(kind == "RotatedL1");
  return std::make_shared<RotatedL1>(basis, seed);
}

void define_presets(py::module_& module) {
  module.def("preset", describe_preset);
  module.def("complete_groups", complete_groups);
  module.def("default_matrix_lr", [](std::string_view optimizer, const py::dict& defaults) {
    return presets::default_matrix_lr(read_settings(optimizer, defaults));
  });
  module.def("rates", rates);
  module.def("check_saved", [](std::string_view optimizer, const py::dict& group) {
    presets::check_saved(read_settings(optimizer, group));
  });
  module.def("describe", [](std::string_view optimizer, const py::dict& group) {
    return presets::describe(read_settings(optimizer, group));
  });
}

}  // namespace rankone::bindings
