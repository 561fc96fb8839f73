// Format version 1 is a flat archive:
//   rankone_format_version, optimizer, group_sizes
//   defaults/ and group/<position>/ each with options/<name>, adamw/<name>, adam_part/<name> and,
//     for LionK, potential
//   parameter/<position>/ with shape and, once it has been stepped, its state: step, momentum,
//     second_moment, and state/<name> for whatever else its rule declares

#include <ATen/core/grad_mode.h>
#include <rankone/optimizers.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <utility>

#include "engine/distributed/step.h"
#include "engine/state.h"
#include "presets/groups.h"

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

std::vector<int64_t> sizes_of(const std::vector<torch::optim::OptimizerParamGroup>& groups) {
  std::vector<int64_t> sizes;
  sizes.reserve(groups.size());
  for (const auto& group : groups) sizes.push_back(std::ssize(group.params()));
  return sizes;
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

void check_header(InputArchive& archive, const std::string& optimizer,
                  const std::vector<int64_t>& sizes) {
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
  const auto saved_sizes = required(archive, "group_sizes").toIntVector();
  TORCH_CHECK_VALUE(saved_sizes == sizes, "the checkpoint's groups hold ",
                    at::IntArrayRef(saved_sizes), " parameters, but this optimizer's hold ",
                    at::IntArrayRef(sizes),
                    "; build it from the same module, parameters or groups as the saved one");
}

OptionValues read_options(InputArchive& archive, const std::string& prefix,
                          const OptionValues& current) {
  const presets::Options& known = presets::preset_named(current.optimizer).all;
  const auto read_all = [&](const char* folder) {
    Values values;
    for (const auto& [name, option] : known) {
      c10::IValue value;
      if (archive.try_read(c10::str(prefix, folder, name), value)) values[name] = value;
    }
    return values;
  };
  OptionValues options = current;
  options.given = read_all("options/");
  options.adamw = read_all("adamw/");
  options.adam_part = read_all("adam_part/");
  for (const auto& [name, option] : known) {
    if (option.is_of_process) options.given[name] = current.find(name);
  }
  if (current.potential) {
    const auto saved = required(archive, prefix + "potential").to<std::string>();
    TORCH_CHECK_VALUE(saved == current.potential->name(), "the checkpoint's potential is ", saved,
                      ", but this optimizer's is ", current.potential->name());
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
  for (const engine::StateEntry& entry : engine::declare_state(group, weight)) {
    saved[entry.name] = required(archive, state_key(group, weight, entry.name)).toTensor();
  }
  return engine::load_state(group, weight, saved);
}

}  // namespace

void Optimizer::save(OutputArchive& archive) const {
  const auto groups = engine_groups();
  const OptionValues& defaults = values_of(*defaults_);
  archive.write("rankone_format_version", kFormatVersion);
  archive.write("optimizer", defaults.optimizer);
  archive.write("group_sizes", sizes_of(param_groups_));
  write_options(archive, "defaults/", defaults);
  for (size_t position = 0; position < groups.size(); ++position) {
    write_options(archive, group_prefix(position), values_of(param_groups_[position].options()));
    for (const engine::Weight& weight : groups[position].weights) {
      archive.write(weight_prefix(weight.index) + "shape", weight.param.sizes().vec());
      for (const auto& [name, tensor] : weight.state) {
        archive.write(state_key(groups[position], weight, name), tensor, /*is_buffer=*/true);
      }
    }
  }
}

void Optimizer::load(InputArchive& archive) {
  const at::NoGradGuard no_grad;
  route_pending();
  check_header(archive, values_of(*defaults_).optimizer, sizes_of(param_groups_));
  OptionValues defaults = read_options(archive, "defaults/", values_of(*defaults_));
  presets::check_defaults(defaults);

  std::vector<OptionValues> options;
  std::vector<engine::Group> groups;
  int64_t index = 0;
  for (const auto& current : param_groups_) {
    options.push_back(
        read_options(archive, group_prefix(options.size()), values_of(current.options())));
    presets::check_saved(options.back());
    engine::Group& group = groups.emplace_back(presets::to_engine(options.back()));
    for (const at::Tensor& param : current.params()) {
      group.weights.push_back({name_of(param, index), index, param});
      group.weights.back().state = read_state(archive, group, group.weights.back());
      if (param.is_complex()) group.weights.pop_back();
      ++index;
    }
    engine::distributed::check_group(group);
  }

  // In place, because users hold references to options.
  values_of(*defaults_) = std::move(defaults);
  for (size_t position = 0; position < options.size(); ++position) {
    values_of(param_groups_[position].options()) = std::move(options[position]);
  }
  state_.clear();
  keep_state(groups);
}

}  // namespace rankone
