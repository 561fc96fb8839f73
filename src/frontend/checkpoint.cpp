// Format version 1 is a flat archive:
//   rankone_format_version, optimizer, group_sizes
//   defaults/ and group/<position>/ each with options/<name>, adamw/<name>, adam_part/<name> and,
//     for LionK, potential
//   parameter/<position>/ with shape and, once it has been stepped, step, momentum and
//     second_moment

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty_like.h>
#include <rankone/optimizers.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <utility>

#include "engine/distributed/step.h"
#include "engine/plan.h"
#include "frontend/group_options.h"

namespace rankone {
namespace {

using detail::OptionValues;
using detail::Values;
using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

constexpr int64_t kFormatVersion = 1;

std::string group_prefix(size_t position) { return c10::str("group/", position, '/'); }
std::string slot_prefix(const engine::Weight& slot) {
  return c10::str("parameter/", slot.index, '/');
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

void write_slot(OutputArchive& archive, const engine::Weight& slot) {
  const std::string prefix = slot_prefix(slot);
  archive.write(prefix + "shape", slot.param.sizes().vec());
  for (const auto& [name, tensor] : slot.state) {
    const char* key = name == "step" ? "step" : name == "exp_avg_sq" ? "second_moment" : "momentum";
    if (tensor.defined()) archive.write(prefix + key, tensor, /*is_buffer=*/true);
  }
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
  const auto read_all = [&](const char* folder, bool are_required) {
    Values values;
    for (const auto& [name, fallback] : optim::preset_of(current).all) {
      const std::string key = c10::str(prefix, folder, name);
      c10::IValue value;
      if (are_required || archive.try_read(key, value)) values[name] = required(archive, key);
    }
    return values;
  };
  OptionValues options = current;
  options.given = read_all("options/", current.stage == OptionValues::Stage::Routed);
  options.adamw = read_all("adamw/", false);
  options.adam_part = read_all("adam_part/", false);
  // This says how the present process runs, not what it computes.
  options.given["fused"] = current.find("fused");
  if (current.potential) {
    const auto saved = required(archive, prefix + "potential").to<std::string>();
    TORCH_CHECK_VALUE(saved == current.potential->name(), "the checkpoint's potential is ", saved,
                      ", but this optimizer's is ", current.potential->name());
  }
  return options;
}

/// Fills in copies of the saved state, on the weight's device and in its memory format.
void read_slot(InputArchive& archive, engine::Weight& slot, bool needs_second_moment) {
  const std::string prefix = slot_prefix(slot);
  const auto check_shape = [&](const char* key, at::IntArrayRef shape) {
    TORCH_CHECK_VALUE(shape == slot.param.sizes(), slot.name, " has shape ", slot.param.sizes(),
                      ", but the checkpoint's ", key, " has shape ", shape);
  };
  const auto read_moment = [&](const char* key) {
    const at::Tensor saved = required(archive, prefix + key).toTensor();
    check_shape(key, saved.sizes());
    return at::empty_like(slot.param, engine::math_dtype(slot)).copy_(saved);
  };

  check_shape("parameter", required(archive, prefix + "shape").toIntVector());
  c10::IValue saved_step;
  if (!archive.try_read(prefix + "step", saved_step)) return;
  const at::Tensor& step = saved_step.toTensor();
  TORCH_CHECK_VALUE(step.dim() == 0 && step.item<int64_t>() >= 0, "the checkpoint's step of ",
                    slot.name, " must be a count, but is ", step);
  slot.state["step"] =
      step.to(slot.param.device(), at::kLong, /*non_blocking=*/false, /*copy=*/true);
  slot.state["momentum_buffer"] = read_moment("momentum");
  if (needs_second_moment) slot.state["exp_avg_sq"] = read_moment("second_moment");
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
    for (const engine::Weight& slot : groups[position].weights) write_slot(archive, slot);
  }
}

void Optimizer::load(InputArchive& archive) {
  const at::NoGradGuard no_grad;
  route_pending();
  check_header(archive, values_of(*defaults_).optimizer, sizes_of(param_groups_));
  OptionValues defaults = read_options(archive, "defaults/", values_of(*defaults_));
  optim::check_defaults(defaults);

  std::vector<OptionValues> options;
  std::vector<engine::Group> groups;
  int64_t index = 0;
  for (const auto& current : param_groups_) {
    options.push_back(
        read_options(archive, group_prefix(options.size()), values_of(current.options())));
    engine::Group& group = groups.emplace_back(optim::to_engine(options.back()));
    for (const at::Tensor& weight : current.params()) {
      engine::Weight slot{name_of(weight, index), index, weight};
      ++index;
      read_slot(archive, slot, std::ranges::any_of(group.rules, &engine::Rule::is_adam));
      if (weight.is_floating_point()) group.weights.push_back(std::move(slot));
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
