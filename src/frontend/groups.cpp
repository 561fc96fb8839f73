// Takes groups into an optimizer, and follows what users then do to them.

#include <rankone/optimizers.h>

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "engine/distributed/connections.h"
#include "engine/distributed/step.h"
#include "engine/sharding.h"
#include "frontend/routes.h"
#include "presets/engine_groups.h"

namespace rankone {
namespace {

using torch::optim::OptimizerParamGroup;

bool are_same(std::span<const at::Tensor> first, std::span<const at::Tensor> second) {
  return std::ranges::equal(first, second,
                            [](const auto& a, const auto& b) { return a.is_same(b); });
}

presets::GivenGroup as_given(std::span<const frontend::Weight> weights,
                             presets::Settings settings) {
  presets::GivenGroup given{{}, std::move(settings)};
  for (const frontend::Weight& weight : weights) given.weights.push_back(weight.facts);
  return given;
}

}  // namespace

std::vector<Group> Optimizer::as_groups(const std::vector<OptimizerParamGroup>& groups) {
  std::vector<Group> converted;
  for (const auto& group : groups) {
    converted.emplace_back(Parameters(group.params()));
    if (group.has_options()) converted.back().options_ = group.options().clone();
  }
  return converted;
}

void Optimizer::add_param_group(const OptimizerParamGroup& group) { append(as_groups({group})); }

void Optimizer::add_param_group(const Parameters& params,
                                const torch::optim::OptimizerOptions& options) {
  append({Group(params, options)});
}

presets::Additions Optimizer::route(std::vector<presets::GivenGroup> given) const {
  const detail::OptionValues& defaults = values_of(*defaults_);
  presets::Place place{routing::Language::Cpp, param_groups_.empty(),
                       std::ssize(routes_->of_weights)};
  for (const auto& group : param_groups_) {
    if (!group.has_options()) continue;
    const auto origin = as_set(group.options()).origin;
    if (!origin || origin->is_apart) continue;
    place.leading_rates.insert(place.leading_rates.end(),
                               {origin->group_lr, group.options().get_lr()});
  }
  presets::Additions added = presets::add_groups(std::move(given), defaults, std::move(place));
  for (const std::string& warning : added.routes.warnings) {
    TORCH_WARN("rankone::", defaults.optimizer, " ", warning);
  }
  return added;
}

void Optimizer::append(const std::vector<Group>& groups) {
  follow_edits();
  const size_t count = param_groups_.size();
  const auto before = routes_;
  std::exception_ptr refusal;
  try {
    append_here(groups);
  } catch (const c10::Error&) {
    refusal = std::current_exception();
  }
  try {
    if (sharding_) check_agreement(*sharding_->ranks, refusal);
    if (refusal) std::rethrow_exception(refusal);
  } catch (const c10::Error&) {
    while (param_groups_.size() > count) param_groups_.pop_back();
    routes_ = before;
    throw;
  }
  if (sharding_) engine::distributed::open_connections(engine_groups().groups);
}

void Optimizer::append_here(const std::vector<Group>& groups) {
  const auto routes = std::make_shared<frontend::Routes>(*routes_);
  const size_t first_source = routes->given.size();
  std::vector<presets::GivenGroup> given;
  for (const Group& group : groups) {
    const presets::Settings settings = group.options_
                                           ? as_set(*group.options_)
                                           : presets::Settings(values_of(*defaults_).optimizer);
    routes->given.push_back({group.params_.weights_, settings});
    given.push_back(as_given(*group.params_.weights_, settings));
  }
  if (first_source == 0) routes->given_at_once = groups.size();
  presets::Additions added = route(std::move(given));

  std::unordered_set<const void*> seen;
  for (const auto& group : routes->groups) {
    for (const at::Tensor& param : group) seen.insert(param.unsafeGetTensorImpl());
  }
  std::vector<presets::UserGroup> checked;
  for (size_t source = 0; source < groups.size(); ++source) {
    std::vector<at::Tensor>& params = routes->groups.emplace_back();
    checked.push_back({added.groups[source]});
    for (const frontend::Weight& weight : *groups[source].params_.weights_) {
      const void* key = weight.param.unsafeGetTensorImpl();
      const auto index = std::ssize(seen);
      const std::string name =
          weight.facts.name.empty() ? c10::str("parameter ", index) : weight.facts.name;
      TORCH_CHECK_VALUE(seen.insert(key).second, name, " appears in more than one parameter group");
      frontend::RoutedWeight& routed = routes->of_weights[key];
      routed = {weight,
                added.routes.of_groups[source][params.size()],
                {static_cast<int64_t>(first_source + source), std::ssize(params)}};
      checked.back().members.push_back({{name, index, weight.param}, &routed.route});
      params.push_back(weight.param);
    }
  }
  for (const engine::Group& group : presets::engine_groups(checked).groups) {
    engine::distributed::check_group(group);
  }
  for (presets::Settings& settings : added.groups) {
    param_groups_.emplace_back(routes->groups[param_groups_.size()], defaults_->clone());
    assign(param_groups_.back().options(), std::move(settings));
  }
  routes_ = routes;
}

void Optimizer::follow_edits() const {
  const auto& seen = routes_->groups;
  bool is_as_seen = seen.size() == param_groups_.size();
  for (size_t position = 0; is_as_seen && position < seen.size(); ++position) {
    const OptimizerParamGroup& group = param_groups_[position];
    is_as_seen = group.has_options() && is_complete(group.options()) &&
                 are_same(group.params(), seen[position]);
  }
  // Only an optimizer that is not const can have been edited.
  if (!is_as_seen) const_cast<Optimizer*>(this)->take_edits();  // NOLINT(*-const-cast)
}

void Optimizer::take_edits() {
  const auto routes = std::make_shared<frontend::Routes>(*routes_);
  routes->of_weights.clear();
  routes->groups.clear();
  for (OptimizerParamGroup& group : param_groups_) {
    const size_t position = routes->groups.size();
    const std::vector<at::Tensor>& params = routes->groups.emplace_back(group.params());
    const bool is_new = position >= routes_->groups.size();
    presets::Settings settings(values_of(*defaults_).optimizer);
    if (group.has_options()) settings = as_set(group.options());
    if (settings.are_defaults) {
      settings = presets::Settings(settings.optimizer);
      TORCH_WARN("group ", position, " of rankone::", settings.optimizer,
                 " has the optimizer's default options, because ",
                 "torch::optim::Optimizer::add_param_group drops any others. Call add_param_group ",
                 "on rankone's own type to keep them.");
    }

    // A weight that takes another's place takes its route.
    std::vector<frontend::RoutedWeight> members;
    std::vector<frontend::Weight> weights;
    for (size_t i = 0; i < params.size(); ++i) {
      const frontend::RoutedWeight* known = routes_->find(params[i]);
      if (known == nullptr && !is_new && i < routes_->groups[position].size()) {
        known = routes_->find(routes_->groups[position][i]);
      }
      members.push_back(known != nullptr
                            ? *known
                            : frontend::RoutedWeight{
                                  frontend::read_weights({params[i]}).front(),
                                  {},
                                  {static_cast<int64_t>(is_new ? routes->given.size() : position),
                                   static_cast<int64_t>(i)}});
      members.back().weight.param = params[i];
      weights.push_back(members.back().weight);
    }
    if (is_new) {
      routes->given.push_back(
          {std::make_shared<const std::vector<frontend::Weight>>(weights), settings});
    }
    const bool has_new_options = !settings.origin;
    const auto is_unrouted = [](const auto& member) {
      return member.route.treatment.rules.empty();
    };
    if (has_new_options || std::ranges::any_of(members, is_unrouted)) {
      presets::Additions added = route({as_given(weights, settings)});
      for (size_t i = 0; i < members.size(); ++i) {
        routing::Route& fresh = added.routes.of_groups.front()[i];
        if (!is_unrouted(members[i])) fresh.stream = members[i].route.stream;
        if (is_unrouted(members[i]) || has_new_options) members[i].route = std::move(fresh);
      }
      if (has_new_options) {
        group.set_options(defaults_->clone());
        assign(group.options(), std::move(added.groups.front()));
      }
    }
    for (auto& member : members) {
      const void* key = member.weight.param.unsafeGetTensorImpl();
      routes->of_weights[key] = std::move(member);
    }
  }
  routes_ = routes;
}

}  // namespace rankone
