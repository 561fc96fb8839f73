#include "presets/groups.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "routing/version_1.h"

namespace rankone::presets {
namespace {

constexpr double kLargestDefaultAdamRate = 1e-3;

double number_or(const Values& values, const std::string& key, double fallback) {
  return values.contains(key) ? values.at(key).toDouble() : fallback;
}

Values values_of(const Options& options, const Settings& defaults) {
  Values values;
  for (const auto& [key, option] : options) {
    const c10::IValue& value = defaults.find(key);
    if (!option.is_optional || value != option.fallback) values[key] = value;
  }
  return values;
}

/// AdamW's settings for all roles, under those of this one.
Values for_role(const Values& all, const std::string& role) {
  Values values;
  for (const auto& [key, value] : all) {
    if (key == without_role(key)) values.emplace(key, value);
    if (key.starts_with(role + '.')) values[without_role(key)] = value;
  }
  return values;
}

/// Only what is set for this role.
Values of_role(Values all, const std::string& role) {
  std::erase_if(all, [](const auto& item) { return item.first == without_role(item.first); });
  return for_role(all, role);
}

std::string name_of(std::optional<routing::Role> role) {
  for (const auto& [name, each] : kRoles) {
    if (each == role) return name;
  }
  return "";
}

/// Completes the groups that are made from one of the user's.
class Completion {
 public:
  Completion(Settings given, const Settings& defaults)
      : preset_(preset_named(defaults.optimizer)), defaults_(defaults), given_(std::move(given)) {
    TORCH_CHECK_VALUE(!preset_.adam_leads() || (given_.adamw.empty() && defaults.adamw.empty()),
                      preset_.name, " takes no adamw overrides: its own lr, betas, eps and ",
                      "weight_decay are those of its Adam");
    for (const auto& [key, option] : group_keys()) {
      if (defaults.given.contains(key)) given_.given.emplace(key, defaults.given.at(key));
    }
    check_ranges(given_);
    asked_ = given_.get<Rules>("rule");
    overrides_ = overlay(given_.adamw, given_.adam_part);
  }

  /// Wrappers copy the optimizer's arguments into every group. Such a copy says nothing of the
  /// group, and must not hand the matrices' rate or decay to AdamW.
  void forget_copied_defaults() {
    if (!asked_.empty()) return;
    std::erase_if(given_.given, [&](const auto& item) {
      const auto& [key, value] = item;
      if (!preset_.arguments.contains(key) || value != defaults_.find(key)) return false;
      // Where nothing decays, the vectors need no group of their own.
      return key != "weight_decay" || value.toDouble() != 0 || defaults_.adamw.contains(key);
    });
  }

  routing::Request request(routing::Language language) const {
    routing::Request request{preset_.takes, preset_.own.name, preset_.adam.name, asked_};
    request.layout = given_.get<std::optional<std::string>>("layout");
    if (given_.given.contains("transposed")) request.transposed = given_.get<bool>("transposed");
    request.split = given_.get<std::vector<int64_t>>("split");
    request.separates_undecayed = !preset_.adam_leads() && !given_.given.contains("weight_decay") &&
                                  !overrides_.contains("weight_decay");
    Settings chosen = defaults_;
    chosen.given = overlay(chosen.given, given_.given);
    request.split_attention = split_attention_of(chosen);
    const Values adamw = overlay(defaults_.adamw, overrides_);
    for (const auto& [name, role] : kRoles) {
      const std::string prefix = std::string(name) + '.';
      const auto first = adamw.lower_bound(prefix);
      if (first != adamw.end() && first->first.starts_with(prefix)) {
        request.separated_roles.push_back(role);
      }
    }
    request.language = language;
    return request;
  }

  /// `beside_matrices` says that some of the user's group got the optimizer's own rule.
  Settings complete(const routing::Treatment& treatment, bool beside_matrices) const {
    const bool has_own = uses(treatment.rules, preset_.own);
    const bool has_adam = uses(treatment.rules, preset_.adam);
    const std::string role = name_of(treatment.role);
    const Rates rates = rates_of(has_own, has_adam, role);
    Values own = own_values();
    Values adam = adam_values(treatment, beside_matrices);
    own["lr_ratio"] = rates.own_ratio;
    adam.emplace("lr_ratio", rates.adam_ratio);
    adam.erase("lr");

    Settings group(preset_.name);
    group.stage = Settings::Stage::Routed;
    group.given = overlay(values_of(preset_.shared, defaults_), has_own ? own : adam);
    if (has_own) group.potential = given_.potential ? given_.potential : defaults_.potential;
    for (const auto& [key, value] : has_own&& has_adam ? adam : Values()) {
      // What the two rules can each have a value of is nested.
      const bool is_nested = key == "lr_ratio" || key == "weight_decay" || key == "eps" ||
                             preset_.own.options.contains(key);
      (is_nested ? group.adam_part : group.given)[key] = value;
    }
    group.set("lr", rates.lr);
    group.set("rule", treatment.rules);
    group.set("layout", treatment.layout);
    group.set("transposed", treatment.transposed);
    group.set("split", treatment.split);
    if (treatment.split.empty()) group.given.erase("split_of");
    if (!treatment.split_of.empty()) group.set("split_of", treatment.split_of);
    if (!role.empty()) group.set("adamw_role", role);
    return group;
  }

 private:
  struct Rates {
    double lr;
    double own_ratio;
    double adam_ratio;
  };

  /// After from_adamw, the matrices' rate over AdamW's, in whose terms lr and weight_decay then
  /// are.
  std::optional<double> matrix_multiple() const {
    if (!preset_.has_adamw_part() || defaults_.find("matrix_lr").isNone()) return {};
    const auto matrix_lr = defaults_.get<double>("matrix_lr");
    const auto lr = defaults_.get<double>("lr");
    TORCH_CHECK_VALUE(lr > 0, "matrix_lr needs an lr above 0, but got ", lr);
    TORCH_CHECK_VALUE(std::isfinite(matrix_lr), "matrix_lr must be finite, but got ", matrix_lr);
    return matrix_lr / lr;
  }

  /// What goes over the group's plain keys: the optimizer's for the role, then the group's `adamw`.
  Values adam_overrides(const std::string& role) const {
    return overlay(of_role(defaults_.adamw, role), for_role(overrides_, role));
  }

  /// After from_adamw, a group's eps and betas are AdamW's, unless it names the other rule.
  bool speaks_of_adamw() const { return asked_.empty() && matrix_multiple().has_value(); }

  Rates rates_of(bool has_own, bool has_adam, const std::string& role) const {
    const auto given_or = [&](const std::string& key, double fallback) {
      return number_or(given_.given, key, fallback);
    };
    const auto main = defaults_.get<double>("lr");
    const std::optional<double> multiple = matrix_multiple();
    const double usual =
        preset_.adam_leads() || multiple ? main : std::min(main, kLargestDefaultAdamRate);
    const double own =
        multiple.value_or(1) *
        given_or(preset_.own_rate, given_or("lr", defaults_.get<double>(preset_.own_rate)));
    const double adam = number_or(adam_overrides(role), "lr",
                                  given_or("lr", number_or(defaults_.adamw, "lr", usual)));
    double lr = given_or("lr", main);
    if (lr == 0) lr = std::max(has_own ? own : 0, has_adam ? adam : 0);  // There is no ratio to 0.
    const Rates rates{lr, lr == 0 ? 1 : own / lr, lr == 0 ? 1 : adam / lr};
    if (!given_.given.contains("lr_ratio")) return rates;

    // Beside a rule it is that rule's ratio. Alone, it scales the rate of whichever rule applies.
    const auto ratio = given_.get<double>("lr_ratio");
    const double leading = has_own ? rates.own_ratio : rates.adam_ratio;
    const double unit = asked_.empty() || leading == 0 ? 1 : leading;
    return {lr, rates.own_ratio / unit * ratio, rates.adam_ratio / unit * ratio};
  }

  Values given_but_rates() const {
    Values values = given_.given;
    for (const auto& [key, option] : preset_.rates) values.erase(key);
    values.erase("lr_ratio");
    return values;
  }

  Values own_values() const {
    Values meant = given_but_rates();
    for (const char* key : {"eps", "betas"}) {
      if (speaks_of_adamw()) meant.erase(key);
    }
    Values values = overlay(values_of(preset_.own.options, defaults_), meant);
    // Where the decay is Adam's, the own rule has one only in a group that asks for it alone.
    const bool is_alone = !asked_.empty() && !uses(asked_, preset_.adam);
    if (preset_.adam_leads() && !(is_alone && values.contains("weight_decay"))) {
      values["weight_decay"] = 0.0;
    }
    // A step decays by lr * weight_decay, as much as under AdamW. A complete group is taken as it
    // is.
    const bool is_complete = !asked_.empty() && given_.given.contains("lr_ratio") &&
                             given_.given.contains("weight_decay");
    if (const auto multiple = matrix_multiple(); multiple && !is_complete) {
      values["weight_decay"] = values.at("weight_decay").toDouble() / *multiple;
    }
    return values;
  }

  Values adam_values(const routing::Treatment& treatment, bool beside_matrices) const {
    Values values;
    for (const auto& [key, option] : preset_.adam.options) {
      const bool is_inherited = preset_.adam_leads() || key == "weight_decay";
      values[key] = is_inherited ? defaults_.find(key) : option.fallback;
    }
    if (treatment.is_undecayed) values["weight_decay"] = 0.0;
    Values meant = given_but_rates();
    std::erase_if(meant, [&](const auto& item) {
      if (speaks_of_adamw() && preset_.adam.options.contains(item.first)) return false;
      return beside_matrices && item.first != "weight_decay" &&
             preset_.own.options.contains(item.first);
    });
    return overlay(overlay(overlay(values, for_role(defaults_.adamw, "")), meant),
                   adam_overrides(name_of(treatment.role)));
  }

  const Preset& preset_;
  const Settings& defaults_;
  Settings given_;
  Rules asked_;       ///< The group's `rule`, or none.
  Values overrides_;  ///< The group's own for its Adam, of every role.
};

}  // namespace

void check_defaults(const Settings& defaults) {
  const Preset& preset = preset_named(defaults.optimizer);
  for (const auto& [key, value] : defaults.given) {
    TORCH_CHECK_VALUE(preset.arguments.contains(key) || !preset.adam.options.contains(key),
                      preset.name, " has no ", key, ", but got ", value,
                      "; to set AdamW's, use adamw(AdamWOverrides().", key, "(...))");
  }
  check_ranges(defaults);
  const Completion completion(Settings(preset.name), defaults);
  to_engine(completion.complete({{preset.own.name, preset.adam.name}}, true));
}

CompleteGroups complete_groups(std::span<const GivenGroup> given, const Settings& defaults,
                               bool is_whole_optimizer, routing::Language language,
                               bool as_version_1) {
  const Preset& preset = preset_named(defaults.optimizer);
  CompleteGroups made;
  std::vector<routing::Routes> routes;
  const auto doubt = [&](const std::vector<std::string>& doubts) {
    for (const std::string& text : doubts) {
      if (std::ranges::count(made.doubts, text) == 0) made.doubts.push_back(text);
    }
  };
  for (size_t source = 0; source < given.size(); ++source) {
    Completion completion(given[source].settings, defaults);
    if (!as_version_1) completion.forget_copied_defaults();
    const auto route = as_version_1 ? routing::route_as_version_1 : routing::route;
    routes.push_back(route(given[source].weights, completion.request(language)));
    const auto& groups = routes.back().groups;
    const bool has_matrices = uses(groups.front().treatment.rules, preset.own);
    for (const routing::Group& group : groups) {
      const auto place = &group == groups.data() ? made.groups.begin() + std::ssize(routes) - 1
                                                 : made.groups.end();
      made.groups.insert(place,
                         {source, completion.complete(group.treatment, has_matrices), group});
    }
    doubt(routes.back().doubts);
  }
  if (is_whole_optimizer) {
    const Completion plain(Settings(preset.name), defaults);
    doubt(routing::doubts_of_optimizer(routes, plain.request(language)));
  }
  return made;
}

}  // namespace rankone::presets
