// Format version 1 is a flat archive:
//   rankone_format_version, optimizer, group_sizes
//   defaults/ and group/<position>/ each with options/<name>, adamw/<name>, adam_part/<name> and,
//     for LionK, potential
//   parameter/<position>/ with shape, listed and, once it has been stepped, its state: step,
//     momentum, second_moment, and state/<name> for whatever else its rule declares
// The first archives lack `listed`, and hold their weights as routing/version_1.h groups them.

#include <ATen/core/grad_mode.h>
#include <rankone/optimizers.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "engine/distributed/step.h"
#include "engine/int8_momentum.h"
#include "engine/state.h"
#include "frontend/route.h"

namespace rankone {
namespace {

using detail::OptionValues;
using detail::Values;
using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

constexpr int64_t kFormatVersion = 1;

std::string group_prefix(size_t position) { return c10::str("group/", position, '/'); }
std::string weight_prefix(int64_t index) { return c10::str("parameter/", index, '/'); }

std::string state_key(const engine::Group& group, const engine::Weight& weight,
                      const std::string& name) {
  const std::string prefix = weight_prefix(weight.index);
  if (name == group.momentum_name) return prefix + "momentum";
  if (name == "exp_avg_sq") return prefix + "second_moment";
  return name == "step" ? prefix + name : prefix + "state/" + name;
}

using Groups = std::vector<std::vector<at::Tensor>>;

Groups weights_of(const std::vector<torch::optim::OptimizerParamGroup>& groups) {
  Groups weights;
  weights.reserve(groups.size());
  for (const auto& group : groups) weights.push_back(group.params());
  return weights;
}

std::vector<int64_t> sizes_of(const Groups& groups) {
  std::vector<int64_t> sizes;
  sizes.reserve(groups.size());
  for (const auto& group : groups) sizes.push_back(std::ssize(group));
  return sizes;
}

std::multiset<const void*> set_of(const Groups& groups) {
  std::multiset<const void*> weights;
  for (const auto& group : groups) {
    for (const at::Tensor& weight : group) weights.insert(weight.unsafeGetTensorImpl());
  }
  return weights;
}

/// The groups that these calls made when the first archives were written.
Groups as_version_1(std::span<const std::shared_ptr<const frontend::Addition>> additions,
                    const OptionValues& defaults) {
  Groups groups;
  std::unordered_map<const void*, frontend::Weight> known;
  for (const auto& each : additions) {
    frontend::Addition addition = *each;
    if (addition.replaced) {
      if (*addition.replaced >= groups.size()) return {};
      std::vector<frontend::Weight> held;
      for (const auto& weight : groups[*addition.replaced]) {
        held.push_back(known.at(weight.unsafeGetTensorImpl()));
      }
      addition.weights = {std::make_shared<const std::vector<frontend::Weight>>(std::move(held))};
    }
    for (const auto& made : addition.complete(defaults, false, /*as_version_1=*/true).groups) {
      const auto replaced = std::exchange(addition.replaced, std::nullopt);
      std::vector<at::Tensor>& group = replaced ? groups[*replaced] : groups.emplace_back();
      group.clear();
      for (const routing::Member& member : made.routed.members) {
        const frontend::Weight& weight = addition.weights[made.source]->at(member.position);
        known.emplace(weight.param.unsafeGetTensorImpl(), weight);
        group.push_back(weight.param);
      }
    }
  }
  return groups;
}

/// Whether the two read their weights as the same matrices, under the same rules.
bool treat_alike(const OptionValues& first, const OptionValues& second) {
  const auto is_stack = [](const OptionValues& group) { return group.find("layout") == "stack"; };
  return is_stack(first) == is_stack(second) &&
         std::ranges::all_of(std::array{"rule", "split", "transposed"},
                             [&](const char* key) { return first.find(key) == second.find(key); });
}

void write_options(OutputArchive& archive, const std::string& prefix, const OptionValues& options) {
  const auto write_all = [&](const char* folder, const Values& values) {
    for (const auto& [key, value] : values) archive.write(c10::str(prefix, folder, key), value);
  };
  write_all("options/", options.given);
  write_all("adamw/", options.adamw);
  write_all("adam_part/", options.adam_part);
  if (options.potential) archive.write(prefix + "potential", options.potential->name());
}

c10::IValue required(InputArchive& archive, const std::string& key) {
  c10::IValue value;
  TORCH_CHECK_VALUE(archive.try_read(key, value), "the checkpoint lacks ", key);
  return value;
}

void check_header(InputArchive& archive, const std::string& optimizer) {
  c10::IValue version;
  TORCH_CHECK_VALUE(archive.try_read("rankone_format_version", version),
                    "the checkpoint was not saved by a rankone optimizer, and cannot be loaded "
                    "into rankone::",
                    optimizer);
  TORCH_CHECK_VALUE(version.isInt() && version.toInt() >= 1 && version.toInt() <= kFormatVersion,
                    "the checkpoint has format version ", version,
                    ", but this rankone reads up to ", kFormatVersion, "; upgrade rankone");
  const auto saved_by = required(archive, "optimizer").to<std::string>();
  TORCH_CHECK_VALUE(saved_by == optimizer, "the checkpoint was saved by rankone::", saved_by,
                    ", and cannot be loaded into rankone::", optimizer);
}

/// The upgrade of options: one that the checkpoint lacks has its default.
OptionValues read_options(InputArchive& archive, const std::string& prefix,
                          const OptionValues& current) {
  const presets::Options& known = presets::preset_named(current.optimizer).all;
  const auto read_all = [&](const char* folder, const std::string& role = "") {
    Values values;
    for (const auto& [name, option] : known) {
      c10::IValue value;
      if (archive.try_read(c10::str(prefix, folder, role, name), value))
        values[role + name] = value;
    }
    return values;
  };
  OptionValues options = current;
  options.given = read_all("options/");
  options.adamw = read_all("adamw/");
  for (const auto& [role, _] : presets::kRoles) {
    options.adamw.merge(read_all("adamw/", std::string(role) + '.'));
  }
  options.adam_part = read_all("adam_part/");
  for (const auto& [name, option] : known) {
    if (option.is_of_process) options.given[name] = current.find(name);
  }
  if (c10::IValue saved; current.potential && archive.try_read(prefix + "potential", saved)) {
    TORCH_CHECK_VALUE(saved == current.potential->name(), "the checkpoint's potential is ",
                      saved.toStringRef(), ", but this optimizer's is ", current.potential->name());
  }
  return options;
}

/// Checked copies of the saved state, or none if the weight was never stepped.
engine::State read_state(InputArchive& archive, const engine::Group& group,
                         const engine::Weight& weight) {
  const auto shape = required(archive, weight_prefix(weight.index) + "shape").toIntVector();
  TORCH_CHECK_VALUE(shape == weight.param.sizes(), weight.name, " has shape ", weight.param.sizes(),
                    ", but the checkpoint's parameter has shape ", at::IntArrayRef(shape));
  if (c10::IValue step; !archive.try_read(state_key(group, weight, "step"), step)) return {};
  engine::State saved;
  const std::string scales = engine::scales_name(group);  // It follows the saved dtype.
  for (const engine::StateEntry& entry : engine::declare_state(group, weight)) {
    if (entry.name == scales) continue;
    saved[entry.name] = required(archive, state_key(group, weight, entry.name)).toTensor();
  }
  if (saved.at(group.momentum_name).scalar_type() == at::kChar) {
    saved[scales] = required(archive, state_key(group, weight, scales)).toTensor();
  }
  return engine::load_state(group, weight, saved);
}

}  // namespace

void Optimizer::save(OutputArchive& archive) const {
  const auto groups = engine_groups();
  const OptionValues& defaults = values_of(*defaults_);
  archive.write("rankone_format_version", kFormatVersion);
  archive.write("optimizer", defaults.optimizer);
  archive.write("group_sizes", sizes_of(weights_of(param_groups_)));
  write_options(archive, "defaults/", defaults);
  for (size_t position = 0; position < groups.size(); ++position) {
    write_options(archive, group_prefix(position), values_of(param_groups_[position].options()));
    for (const engine::Weight& weight : groups[position].weights) {
      archive.write(weight_prefix(weight.index) + "shape", weight.param.sizes().vec());
      const auto route = routes_.find(weight.param.unsafeGetTensorImpl());
      archive.write(weight_prefix(weight.index) + "listed",
                    route == routes_.end() ? std::vector<int64_t>() : route->second->listed);
      for (const auto& [name, tensor] : weight.state) {
        archive.write(state_key(groups[position], weight, name), tensor, /*is_buffer=*/true);
      }
    }
  }
}

Groups Optimizer::groups_of(InputArchive& archive) const {
  const auto sizes = required(archive, "group_sizes").toIntVector();
  Groups current = weights_of(param_groups_);
  Groups saved;
  if (c10::IValue first; archive.try_read(weight_prefix(0) + "listed", first)) {
    std::map<std::vector<int64_t>, at::Tensor> by_place;
    for (const auto& [key, route] : routes_) by_place[route->listed] = route->weight.param;
    int64_t index = 0;
    for (const int64_t size : sizes) {
      std::vector<at::Tensor>& group = saved.emplace_back();
      while (std::ssize(group) < size) {
        group.push_back(
            by_place[required(archive, weight_prefix(index++) + "listed").toIntVector()]);
      }
    }
  } else {
    saved = as_version_1(additions_, values_of(*defaults_));
  }
  if (sizes_of(saved) == sizes && set_of(saved) == set_of(current)) return saved;
  TORCH_CHECK_VALUE(sizes_of(current) == sizes, "the checkpoint's groups hold ",
                    at::IntArrayRef(sizes), " parameters, but this optimizer's hold ",
                    at::IntArrayRef(sizes_of(current)),
                    "; build it from the same module, parameters or groups as the saved one");
  return current;
}

void Optimizer::load(InputArchive& archive) {
  const at::NoGradGuard no_grad;
  route_pending();
  check_header(archive, values_of(*defaults_).optimizer);
  const Groups weights = groups_of(archive);
  OptionValues defaults = read_options(archive, "defaults/", values_of(*defaults_));
  presets::check_defaults(defaults);
  std::unordered_map<const void*, size_t> group_of;
  for (size_t position = 0; position < param_groups_.size(); ++position) {
    for (const auto& param : param_groups_[position].params()) {
      group_of[param.unsafeGetTensorImpl()] = position;
    }
  }
  const auto options_of = [&](const at::Tensor& param) -> const OptionValues& {
    return values_of(param_groups_[group_of.at(param.unsafeGetTensorImpl())].options());
  };

  std::vector<OptionValues> options;
  std::vector<engine::Group> groups;
  std::vector<const void*> rerouted;
  int64_t index = 0;
  for (const std::vector<at::Tensor>& params : weights) {
    const size_t position = options.size();
    // What no checkpoint holds, a potential above all, comes from where the weights are now.
    OptionValues current =
        values_of(param_groups_[std::min(position, param_groups_.size() - 1)].options());
    if (!params.empty()) current = options_of(params.front());
    for (const at::Tensor& param : params) {
      if (!current.potential) current.potential = options_of(param).potential;
    }
    if (!current.potential) current.potential = defaults.potential;
    options.push_back(read_options(archive, group_prefix(position), current));
    presets::check_saved(options.back());
    engine::Group& group = groups.emplace_back(presets::to_engine(options.back()));
    for (const at::Tensor& param : params) {
      if (!treat_alike(options_of(param), options.back())) {
        rerouted.push_back(param.unsafeGetTensorImpl());
      }
      group.weights.push_back({name_of(param, index), index, param});
      group.weights.back().state = read_state(archive, group, group.weights.back());
      if (param.is_complex()) group.weights.pop_back();
      ++index;
    }
    engine::distributed::check_group(group);
  }
  if (!rerouted.empty() || sizes_of(weights) != sizes_of(weights_of(param_groups_))) {
    TORCH_WARN("rankone::", defaults.optimizer, " goes on under the checkpoint's routing, which ",
               "differs from its own. See routing().");
  }

  // In place, because users hold references to options.
  values_of(*defaults_) = std::move(defaults);
  while (param_groups_.size() > weights.size()) param_groups_.pop_back();
  for (size_t position = 0; position < weights.size(); ++position) {
    if (position == param_groups_.size()) {
      param_groups_.emplace_back(weights[position], defaults_->clone());
    }
    param_groups_[position].params() = weights[position];
    for (const at::Tensor& param : weights[position]) {
      const auto route = routes_.find(param.unsafeGetTensorImpl());
      if (route == routes_.end() || std::ranges::count(rerouted, route->first) == 0) continue;
      route->second = std::make_shared<frontend::Route>(
          frontend::Route{route->second->weight, options[position].get<presets::Rules>("rule"),
                          "as in the checkpoint", route->second->listed});
    }
    values_of(param_groups_[position].options()) = std::move(options[position]);
  }
  state_.clear();
  keep_state(groups);
}

}  // namespace rankone
