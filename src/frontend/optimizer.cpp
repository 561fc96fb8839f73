#include <ATen/core/grad_mode.h>
#include <c10/util/StringUtil.h>
#include <rankone/optimizers.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <ostream>
#include <unordered_set>
#include <utility>

#include "engine/distributed/sharding.h"
#include "engine/distributed/step.h"
#include "frontend/routing.h"

namespace rankone {
namespace {

using detail::OptionValues;
using torch::optim::OptimizerOptions;
using torch::optim::OptimizerParamGroup;
using Rules = std::vector<std::string>;

std::string label(const std::string& name, int64_t index) {
  return name.empty() ? "parameter " + std::to_string(index) : name;
}

/// Throws if a step would refuse the new groups, or if they repeat a parameter of a kept one.
void check_new_groups(const std::vector<optim::RoutedGroup>& groups,
                      const std::vector<OptimizerParamGroup>& existing,
                      const OptimizerParamGroup* replaced = nullptr) {
  std::unordered_set<const void*> seen;
  for (const auto& group : existing) {
    if (&group == replaced) continue;
    for (const auto& weight : group.params()) seen.insert(weight.unsafeGetTensorImpl());
  }
  for (const auto& group : groups) {
    engine::Group checked = optim::to_engine(group.options);
    for (const auto& route : group.routes) {
      const at::Tensor& weight = route.weight.param;
      const auto index = std::ssize(seen);
      const std::string name = label(route.weight.name, index);
      TORCH_CHECK_VALUE(seen.insert(weight.unsafeGetTensorImpl()).second, name,
                        " appears in more than one parameter group");
      // Quantized and other frozen tensors are welcome for as long as they get no gradient.
      if (weight.is_floating_point()) checked.weights.push_back({name, index, weight});
    }
    engine::distributed::check_group(checked);
  }
}

}  // namespace

Optimizer::Optimizer(const std::vector<Group>& groups, const Options& defaults)
    : torch::optim::Optimizer(std::vector<OptimizerParamGroup>(), defaults.clone()) {
  const auto is_empty = [](const Group& group) { return group.params_.weights_->empty(); };
  TORCH_CHECK_VALUE(!std::ranges::all_of(groups, is_empty),
                    "optimizer got an empty parameter list");
  optim::check_defaults(defaults.values_);
  values_of(*defaults_).stage = OptionValues::Stage::Defaults;
  append(groups);
}

std::vector<Group> Optimizer::as_groups(const std::vector<OptimizerParamGroup>& groups) {
  std::vector<Group> converted;
  for (const auto& group : groups) {
    converted.emplace_back(Parameters(group.params()));
    if (group.has_options()) converted.back().options_ = group.options().clone();
  }
  return converted;
}

const OptionValues& Optimizer::values_of(const OptimizerOptions& options) const {
  const std::string& name = dynamic_cast<const Options&>(*defaults_).values_.optimizer;
  const auto* ours = dynamic_cast<const Options*>(&options);
  TORCH_CHECK_TYPE(ours && ours->values_.optimizer == name, "a group of rankone::", name,
                   " takes rankone::", name, "Options, but got ",
                   c10::demangle(typeid(options).name()));
  return ours->values_;
}

OptionValues& Optimizer::values_of(OptimizerOptions& options) const {
  values_of(std::as_const(options));
  return dynamic_cast<Options&>(options).values_;
}

std::string Optimizer::name_of(const at::Tensor& weight, int64_t index) const {
  const auto route = routes_.find(weight.unsafeGetTensorImpl());
  return label(route == routes_.end() ? "" : route->second->weight.name, index);
}

void Optimizer::add_param_group(const OptimizerParamGroup& group) { append(as_groups({group})); }

void Optimizer::add_param_group(const Parameters& params, const Options& options) {
  append({Group(params, options)});
}

void Optimizer::append(const std::vector<Group>& groups) {
  route_pending();
  const OptionValues& defaults = values_of(*defaults_);
  const OptionValues none(defaults.optimizer);
  // The user's groups keep their positions, and what routing takes out of them follows.
  std::vector<optim::RoutedGroup> routed;
  for (const Group& group : groups) {
    const auto made = optim::route_group(
        *group.params_.weights_, group.options_ ? values_of(*group.options_) : none, defaults);
    routed.insert(routed.begin() + (&group - groups.data()), made.front());
    routed.insert(routed.end(), made.begin() + 1, made.end());
  }
  check_new_groups(routed, param_groups_);
  optim::warn_of_doubts(routed, /*is_whole_optimizer=*/param_groups_.empty());
  for (const auto& group : routed) param_groups_.push_back(adopt(group));
  try {
    if (sharding_) check_agreement(*sharding_->ranks);
  } catch (const c10::ValueError&) {
    for (size_t i = 0; i < routed.size(); ++i) param_groups_.pop_back();
    throw;
  }
}

void Optimizer::route_pending() const {
  for (size_t position = 0; position < param_groups_.size(); ++position) {
    const OptimizerParamGroup& group = param_groups_[position];
    if (group.has_options() && values_of(group.options()).stage == OptionValues::Stage::Routed) {
      continue;
    }
    // Only an optimizer that is not const can have been handed such a group.
    const_cast<Optimizer*>(this)->reroute(position);  // NOLINT(*-const-cast)
  }
}

void Optimizer::reroute(size_t position) {
  const OptimizerParamGroup& group = param_groups_[position];
  const OptionValues& defaults = values_of(*defaults_);
  OptionValues given =
      group.has_options() ? values_of(group.options()) : OptionValues(defaults.optimizer);
  if (given.stage == OptionValues::Stage::Defaults) {
    TORCH_WARN("group ", position, " of rankone::", defaults.optimizer, " has the optimizer's ",
               "default options, because torch::optim::Optimizer::add_param_group drops any ",
               "others. Call add_param_group on rankone's own type to keep them.");
    given = OptionValues(defaults.optimizer);
  }
  std::vector<optim::Weight> weights = *Parameters(group.params()).weights_;
  for (optim::Weight& weight : weights) {
    const auto known = routes_.find(weight.param.unsafeGetTensorImpl());
    if (known != routes_.end()) weight = known->second->weight;
  }
  const auto routed = optim::route_group(weights, given, defaults);
  check_new_groups(routed, param_groups_, &group);
  optim::warn_of_doubts(routed, /*is_whole_optimizer=*/false);
  param_groups_[position] = adopt(routed.front());
  for (size_t i = 1; i < routed.size(); ++i) param_groups_.push_back(adopt(routed[i]));
}

OptimizerParamGroup Optimizer::adopt(const optim::RoutedGroup& group) {
  OptimizerParamGroup adopted(std::vector<at::Tensor>(), defaults_->clone());
  values_of(adopted.options()) = group.options;
  for (const optim::Route& route : group.routes) {
    adopted.params().push_back(route.weight.param);
    routes_[route.weight.param.unsafeGetTensorImpl()] = std::make_shared<const optim::Route>(route);
  }
  return adopted;
}

std::vector<engine::Group> Optimizer::engine_groups() const {
  route_pending();
  std::vector<engine::Group> groups;
  int64_t index = 0;
  for (const auto& group : param_groups_) {
    auto& slots = groups.emplace_back(optim::to_engine(values_of(group.options()))).weights;
    slots.reserve(group.params().size());
    for (const at::Tensor& weight : group.params()) {
      slots.push_back({name_of(weight, index), index, weight, weight.grad()});
      slots.back().sharding = sharding_;
      ++index;
      const auto found = state_.find(weight.unsafeGetTensorImpl());
      if (found == state_.end()) continue;
      const auto& state = dynamic_cast<const ParameterState&>(*found->second);
      slots.back().state = {{"step", state.step()},
                            {"momentum_buffer", state.momentum_buffer()},
                            {"exp_avg_sq", state.exp_avg_sq()}};
    }
  }
  return groups;
}

void Optimizer::keep_state(const std::vector<engine::Group>& groups) {
  for (const engine::Group& group : groups) {
    for (const engine::Weight& slot : group.weights) {
      if (slot.state.empty()) continue;
      auto& state = state_[slot.param.unsafeGetTensorImpl()];
      if (!state) state = std::make_unique<ParameterState>();
      dynamic_cast<ParameterState&>(*state)
          .step(slot.state.at("step"))
          .momentum_buffer(slot.state.at("momentum_buffer"))
          .exp_avg_sq(slot.state.contains("exp_avg_sq") ? slot.state.at("exp_avg_sq")
                                                        : at::Tensor());
    }
  }
}

at::Tensor Optimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode enable_grad(true);
    loss = closure();
  }
  const at::NoGradGuard no_grad;
  auto groups = engine_groups();
  engine::distributed::step(groups);
  keep_state(groups);
  return loss;
}

Routing Optimizer::routing() const {
  route_pending();
  Routing routing;
  for (const auto& group : param_groups_) {
    const auto rules = values_of(group.options()).get<Rules>("rule");
    for (const at::Tensor& weight : group.params()) {
      const auto route = routes_.find(weight.unsafeGetTensorImpl());
      const bool is_as_routed = route != routes_.end() && route->second->treatment.rules == rules;
      routing.push_back({name_of(weight, std::ssize(routing)), weight.sizes().vec(),
                         c10::Join("/", rules),
                         is_as_routed ? route->second->reason : "changed later"});
    }
  }
  return routing;
}

std::ostream& operator<<(std::ostream& out, const Routing& routing) {
  std::vector<std::array<std::string, 4>> rows{{"name", "shape", "rule", "why"}};
  for (const auto& [name, shape, rule, reason] : routing) {
    rows.push_back({name, c10::str(at::IntArrayRef(shape)), rule, reason});
  }
  for (size_t column = 0; column < 3; ++column) {
    size_t width = 0;
    for (const auto& row : rows) width = std::max(width, row[column].size());
    for (auto& row : rows) row[column].resize(width + 2, ' ');
  }
  for (const auto& row : rows) out << (&row == rows.data() ? "" : "\n") << c10::Join("", row);
  return out;
}

}  // namespace rankone
