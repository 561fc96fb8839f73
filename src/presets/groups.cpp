#include "presets/groups.h"

#include <algorithm>
#include <utility>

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

  routing::Request request(routing::Language language) const {
    routing::Request request{preset_.takes, preset_.own.name, preset_.adam.name, asked_};
    request.layout = given_.get<std::optional<std::string>>("layout");
    if (given_.given.contains("transposed")) request.transposed = given_.get<bool>("transposed");
    request.split = given_.get<std::vector<int64_t>>("split");
    request.separates_undecayed = !preset_.adam_leads() && !given_.given.contains("weight_decay") &&
                                  !overrides_.contains("weight_decay");
    request.language = language;
    return request;
  }

  /// `beside_matrices` says that some of the user's group got the optimizer's own rule.
  Settings complete(const routing::Treatment& treatment, bool beside_matrices) const {
    const bool has_own = uses(treatment.rules, preset_.own);
    const bool has_adam = uses(treatment.rules, preset_.adam);
    const Rates rates = rates_of(has_own, has_adam);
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
    return group;
  }

 private:
  struct Rates {
    double lr;
    double own_ratio;
    double adam_ratio;
  };

  Rates rates_of(bool has_own, bool has_adam) const {
    const auto given_or = [&](const std::string& key, double fallback) {
      return number_or(given_.given, key, fallback);
    };
    const auto main = defaults_.get<double>("lr");
    const double usual = preset_.adam_leads() ? main : std::min(main, kLargestDefaultAdamRate);
    const double own =
        given_or(preset_.own_rate, given_or("lr", defaults_.get<double>(preset_.own_rate)));
    const double adam =
        number_or(overrides_, "lr", given_or("lr", number_or(defaults_.adamw, "lr", usual)));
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
    Values values = overlay(values_of(preset_.own.options, defaults_), given_but_rates());
    // Where the decay is Adam's, the own rule has one only in a group that asks for it alone.
    const bool is_alone = !asked_.empty() && !uses(asked_, preset_.adam);
    if (preset_.adam_leads() && !(is_alone && values.contains("weight_decay"))) {
      values["weight_decay"] = 0.0;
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
      return beside_matrices && item.first != "weight_decay" &&
             preset_.own.options.contains(item.first);
    });
    return overlay(overlay(overlay(values, defaults_.adamw), meant), overrides_);
  }

  const Preset& preset_;
  const Settings& defaults_;
  Settings given_;
  Rules asked_;       ///< The group's `rule`, or none.
  Values overrides_;  ///< The group's own for its Adam.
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
                               bool is_whole_optimizer, routing::Language language) {
  const Preset& preset = preset_named(defaults.optimizer);
  CompleteGroups made;
  std::vector<routing::Routes> routes;
  const auto doubt = [&](const std::vector<std::string>& doubts) {
    for (const std::string& text : doubts) {
      if (std::ranges::count(made.doubts, text) == 0) made.doubts.push_back(text);
    }
  };
  for (size_t source = 0; source < given.size(); ++source) {
    const Completion completion(given[source].settings, defaults);
    routes.push_back(routing::route(given[source].weights, completion.request(language)));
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
