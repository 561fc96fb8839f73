#include <ATen/core/grad_mode.h>
#include <c10/util/StringUtil.h>
#include <rankone/optimizers.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <ostream>
#include <unordered_set>
#include <utility>

#include "engine/distributed/step.h"
#include "engine/sharding.h"
#include "frontend/route.h"
#include "presets/rates.h"

namespace rankone {
namespace {

using detail::OptionValues;
using presets::Rules;
using torch::optim::OptimizerOptions;
using torch::optim::OptimizerParamGroup;
using Weights = std::vector<frontend::Weight>;

std::string label(const std::string& name, int64_t index) {
  return name.empty() ? "parameter " + std::to_string(index) : name;
}

}  // namespace

Parameters::Parameters(const torch::nn::Module& module)
    : weights_(std::make_shared<Weights>(frontend::read_weights(module))) {}
Parameters::Parameters(const torch::OrderedDict<std::string, at::Tensor>& named)
    : weights_(std::make_shared<Weights>(frontend::read_weights(named))) {}
Parameters::Parameters(const std::vector<at::Tensor>& tensors)
    : weights_(std::make_shared<Weights>(frontend::read_weights(tensors))) {}

Optimizer::Optimizer(const std::vector<Group>& groups, const Options& defaults)
    : torch::optim::Optimizer(std::vector<OptimizerParamGroup>(), defaults.clone()) {
  const auto is_empty = [](const Group& group) { return group.params_.weights_->empty(); };
  TORCH_CHECK_VALUE(!std::ranges::all_of(groups, is_empty),
                    "optimizer got an empty parameter list");
  presets::check_defaults(defaults.values_);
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
  return label(route == routes_.end() ? "" : route->second->weight.facts.name, index);
}

void Optimizer::add_param_group(const OptimizerParamGroup& group) { append(as_groups({group})); }

void Optimizer::add_param_group(const Parameters& params, const Options& options) {
  append({Group(params, options)});
}

void Optimizer::take_from_adamw(Options& options, const detail::Values& adamw,
                                std::optional<double> matrix_lr) {
  OptionValues& values = options.values_;
  for (const char* key : {"lr", "weight_decay"}) values.given[key] = adamw.at(key);
  for (const char* key : {"betas", "eps"}) values.adamw.emplace(key, adamw.at(key));
  values.set("matrix_lr", matrix_lr ? *matrix_lr : presets::default_matrix_lr(values));
}

void Optimizer::append(const std::vector<Group>& groups, std::optional<size_t> replaced) {
  if (!replaced) route_pending();
  if (!sharding_ || replaced) return append_here(groups, replaced);
  const size_t count = param_groups_.size();
  std::exception_ptr refusal;
  try {
    append_here(groups, replaced);
  } catch (const c10::Error&) {
    refusal = std::current_exception();
  }
  try {
    check_agreement(*sharding_->ranks, refusal);
  } catch (const c10::Error&) {
    if (!refusal) additions_.pop_back();
    while (param_groups_.size() > count) {
      for (const auto& weight : param_groups_.back().params()) {
        routes_.erase(weight.unsafeGetTensorImpl());
      }
      param_groups_.pop_back();
    }
    throw;
  }
  engine::distributed::note_agreement(engine_groups());
}

void Optimizer::append_here(const std::vector<Group>& groups, std::optional<size_t> replaced) {
  const OptionValues& defaults = values_of(*defaults_);
  frontend::Addition addition{.replaced = replaced};
  for (const Group& group : groups) {
    addition.weights.push_back(group.params_.weights_);
    addition.settings.push_back(group.options_ ? values_of(*group.options_)
                                               : OptionValues(defaults.optimizer));
  }
  const auto made = addition.complete(defaults, param_groups_.empty());
  int64_t earlier = 0;
  for (const auto& each : additions_) earlier += each->replaced ? 0 : std::ssize(each->weights);

  std::unordered_set<const void*> seen;
  for (size_t position = 0; position < param_groups_.size(); ++position) {
    if (position == replaced) continue;
    for (const auto& weight : param_groups_[position].params())
      seen.insert(weight.unsafeGetTensorImpl());
  }
  std::vector<OptimizerParamGroup> added;
  decltype(routes_) routes;
  for (const auto& [source, settings, routed] : made.groups) {
    added.emplace_back(std::vector<at::Tensor>(), defaults_->clone());
    OptionValues& values = values_of(added.back().options());
    values = settings;
    // Every group holds the optimizer's struct, and so answers for all of its options.
    values.given = presets::overlay(defaults.given, settings.given);
    engine::Group checked = presets::to_engine(values);
    for (const routing::Member& member : routed.members) {
      const frontend::Weight& weight = groups[source].params_.weights_->at(member.position);
      const void* key = weight.param.unsafeGetTensorImpl();
      const auto index = std::ssize(seen);
      checked.weights.push_back({label(weight.facts.name, index), index, weight.param});
      TORCH_CHECK_VALUE(seen.insert(key).second, checked.weights.back().name,
                        " appears in more than one parameter group");
      // It is welcome for as long as it gets no gradient.
      if (weight.param.is_complex()) checked.weights.pop_back();
      added.back().params().push_back(weight.param);
      std::vector listed{earlier + static_cast<int64_t>(source),
                         static_cast<int64_t>(member.position)};
      if (replaced && routes_.contains(key)) listed = routes_.at(key)->listed;
      routes[key] = std::make_shared<frontend::Route>(
          frontend::Route{weight, routed.treatment.rules, member.reason, listed});
    }
    engine::distributed::check_group(checked);
  }
  for (const std::string& doubt : made.doubts)
    TORCH_WARN("rankone::", defaults.optimizer, " ", doubt);

  // A group that came through libtorch's own add_param_group is new, though it replaces itself.
  if (replaced && !routes.empty() && !routes_.contains(routes.begin()->first)) {
    addition.replaced.reset();
  }
  for (auto& [key, route] : routes) routes_[key] = std::move(route);
  if (replaced) param_groups_[*replaced] = std::move(added.front());
  std::move(added.begin() + (replaced ? 1 : 0), added.end(), std::back_inserter(param_groups_));
  additions_.push_back(std::make_shared<frontend::Addition>(std::move(addition)));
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
  Group group = as_groups({param_groups_[position]}).front();
  if (group.options_ && values_of(*group.options_).stage == OptionValues::Stage::Defaults) {
    TORCH_WARN("group ", position, " of rankone::", values_of(*defaults_).optimizer,
               " has the optimizer's default options, because ",
               "torch::optim::Optimizer::add_param_group drops any others. Call add_param_group ",
               "on rankone's own type to keep them.");
    group.options_.reset();
  }
  Weights weights = *group.params_.weights_;
  for (frontend::Weight& weight : weights) {
    const auto known = routes_.find(weight.param.unsafeGetTensorImpl());
    if (known != routes_.end()) weight = known->second->weight;
  }
  group.params_.weights_ = std::make_shared<Weights>(std::move(weights));
  append({group}, position);
}

std::vector<engine::Group> Optimizer::engine_groups(std::exception_ptr* refusal) const {
  route_pending();
  std::vector<engine::Group> groups;
  int64_t index = 0;
  for (const auto& ours : param_groups_) {
    engine::Group& group = groups.emplace_back();
    try {
      group = presets::to_engine(values_of(ours.options()));
      if (sharding_) group.description = presets::describe(values_of(ours.options()));
    } catch (const c10::Error&) {
      if (refusal == nullptr) throw;
      if (!*refusal) *refusal = std::current_exception();
    }
    group.weights.reserve(ours.params().size());
    for (const at::Tensor& param : ours.params()) {
      engine::Weight& weight = group.weights.emplace_back(
          engine::Weight{name_of(param, index), index, param, param.grad()});
      weight.sharding = sharding_;
      ++index;
      const auto found = state_.find(param.unsafeGetTensorImpl());
      if (found == state_.end()) continue;
      const auto& state = dynamic_cast<const ParameterState&>(*found->second);
      weight.state = state.others();
      weight.state.insert({{"step", state.step()},
                           {group.momentum_name, state.momentum_buffer()},
                           {"exp_avg_sq", state.exp_avg_sq()}});
      std::erase_if(weight.state, [](const auto& item) { return !item.second.defined(); });
    }
  }
  return groups;
}

void Optimizer::keep_state(const std::vector<engine::Group>& groups) {
  for (const engine::Group& group : groups) {
    for (const engine::Weight& weight : group.weights) {
      if (weight.state.empty()) continue;
      auto& kept = state_[weight.param.unsafeGetTensorImpl()];
      if (!kept) kept = std::make_unique<ParameterState>();
      auto& state = dynamic_cast<ParameterState&>(*kept);
      for (const auto& [name, tensor] : weight.state) {
        (name == "step"                ? state.step()
         : name == group.momentum_name ? state.momentum_buffer()
         : name == "exp_avg_sq"        ? state.exp_avg_sq()
                                       : state.others()[name]) = tensor;
      }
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
  std::exception_ptr refusal;
  auto groups = engine_groups(&refusal);
  const auto was_a_vector = [&](const engine::Weight& weight) {
    const auto route = routes_.find(weight.param.unsafeGetTensorImpl());
    return route != routes_.end() && route->second->weight.facts.shape.size() < 2;
  };
  try {
    for (const engine::Group& group : groups) presets::check_not_flattened(group, was_a_vector);
  } catch (const c10::Error&) {
    if (!refusal) refusal = std::current_exception();
  }
  engine::distributed::step(groups, {}, refusal);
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
      const bool is_as_routed = route != routes_.end() && route->second->rules == rules;
      routing.push_back({name_of(weight, std::ssize(routing)), weight.sizes().vec(),
                         c10::Join("/", rules),
                         is_as_routed ? route->second->reason : "changed later"});
    }
  }
  return routing;
}

std::map<std::string, double> Optimizer::rates() const {
  std::vector<presets::RatedGroup> groups;
  for (const engine::Group& group : engine_groups()) {
    auto& rated =
        groups.emplace_back(presets::RatedGroup{values_of(param_groups_[groups.size()].options())});
    for (const engine::Weight& weight : group.weights) {
      if (group.warmup_steps == 0 || weight.state.empty()) continue;
      rated.steps = weight.state.at("step").item<int64_t>();
      break;
    }
  }
  const auto rates = presets::rates_of(groups);
  return {rates.begin(), rates.end()};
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
