// Defaults, and how they fill a group. python/rankone/_groups.py does the same for Python.

#include "frontend/group_options.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>
#include <variant>

#include "presets/settings.h"

namespace rankone::optim {
namespace {

using Betas = std::tuple<double, double>;
using Rules = std::vector<std::string>;

Values overlay(Values below, const Values& above) {
  for (const auto& [key, value] : above) below[key] = value;
  return below;
}

Values adamw_defaults() { return {{"betas", Betas(0.9, 0.999)}, {"eps", 1e-8}}; }

Values group_keys() {
  return {{"rule", Rules()},
          {"layout", std::nullopt},
          {"split", std::vector<int64_t>()},
          {"transposed", false},
          {"lr_ratio", 1.0}};
}

Preset make_preset(const char* own_rule, const Values& own, const char* adam_rule = "adamw") {
  const Values shared = {
      {"maximize", false}, {"fused", std::nullopt}, {"stochastic_rounding", true}, {"seed", 0}};
  return {own_rule, adam_rule, own,
          overlay(overlay(overlay(shared, group_keys()), adamw_defaults()), own)};
}

std::map<std::string, Preset> make_presets() {
  const Values newton_schulz = {
      {"ns_steps", 5}, {"ns_coefficients", "jordan"}, {"ns_dtype", std::nullopt}};
  const Values sgd = {
      {"lr", 1e-3}, {"weight_decay", 0.0}, {"momentum", 0.95}, {"nesterov", true}, {"eps", 1e-15}};
  const Values lion = {{"lr", 1e-4}, {"weight_decay", 0.0}, {"betas", Betas(0.9, 0.99)}};
  const Values muon =
      overlay(overlay(sgd, newton_schulz), {{"weight_decay", 0.1}, {"adjust_lr_fn", std::nullopt}});
  const Values snsu = overlay(muon, {{"lr", 3e-3}, {"weight_decay", 0.07}, {"blocks", 2}});
  const Values robn =
      overlay(sgd, {{"lr", 1.5e-3}, {"weight_decay", 0.07}, {"eps", 1e-8}, {"basis", "hadamard"}});
  const Values adam = overlay(adamw_defaults(), {{"lr", 1e-3}, {"weight_decay", 0.1}});
  const Values oam = overlay(overlay(adam, newton_schulz), {{"ns_steps", 3},
                                                            {"attention_lr", 0.015},
                                                            {"attention_momentum", 0.0},
                                                            {"bias_correction", false},
                                                            {"warmup_steps", 1000},
                                                            {"max_grad_norm", 2.0}});
  return {{"NormalizedSGD", make_preset("normalizedsgd", sgd)},
          {"Lion", make_preset("lion", lion)},
          {"Muon", make_preset("muon", muon)},
          {"SNSU", make_preset("snsu", snsu)},
          {"ROBN", make_preset("robn", robn)},
          {"OAM", make_preset("attention", oam, "adam")},
          {"LionK", make_preset("lionk", overlay(lion, {{"adjust_lr_fn", "none"}}))},
          {"AdamW", make_preset("adamw", adam)}};
}

bool is_oam(const Preset& preset) { return preset.own_rule == "attention"; }

bool has(const Rules& rules, const std::string& rule) {
  return std::ranges::find(rules, rule) != rules.end();
}

std::optional<double> rate(const Values& values, const std::string& key, const char* owner = "") {
  if (!values.contains(key)) return std::nullopt;
  const double value = values.at(key).toDouble();
  TORCH_CHECK_VALUE(std::isfinite(value) && value >= 0, owner, key,
                    " must be finite and at least 0, but got ", value);
  return value;
}

struct Rates {
  double lr;
  double own_ratio;
  double adam_ratio;
};

Rates rates_of(const OptionValues& given, const OptionValues& defaults, const Rules& rules) {
  const Preset& preset = preset_of(defaults);
  const Values inherited = overlay(preset.all, defaults.given);
  const double main = rate(inherited, "lr").value_or(0);
  const double own_default = rate(inherited, "attention_lr").value_or(main);
  const double adam_default =
      rate(defaults.adamw, "lr", "adamw's ").value_or(is_oam(preset) ? main : std::min(main, 1e-3));

  const auto given_lr = rate(given.given, "lr");
  const double own = rate(given.given, "attention_lr").value_or(given_lr.value_or(own_default));
  const double adam = rate(given.adamw, "lr", "adamw's ").value_or(given_lr.value_or(adam_default));
  double lr = given_lr.value_or(main);
  if (lr == 0) {  // There is no ratio to zero.
    lr = std::max(has(rules, preset.own_rule) ? own : 0, has(rules, preset.adam_rule) ? adam : 0);
  }
  Rates rates{lr, lr == 0 ? 1 : own / lr, lr == 0 ? 1 : adam / lr};

  // Beside a rule it is that rule's ratio. Alone, it scales the rate of whichever rule applies.
  if (const auto ratio = rate(given.given, "lr_ratio")) {
    const double leading = has(rules, preset.own_rule) ? rates.own_ratio : rates.adam_ratio;
    const double unit = given.get<Rules>("rule").empty() || leading == 0 ? 1 : leading;
    rates.own_ratio = rates.own_ratio / unit * *ratio;
    rates.adam_ratio = rates.adam_ratio / unit * *ratio;
  }
  return rates;
}

/// The options that Adam reads and that a matrix rule can have other values of.
Values adam_options(const OptionValues& given, const OptionValues& defaults, Standing standing) {
  const Preset& preset = preset_of(defaults);
  Values adam = adamw_defaults();
  adam["weight_decay"] = standing.holds_vectors ? c10::IValue(0.0) : defaults.find("weight_decay");
  for (auto& [key, value] : adam) {
    const bool is_for_matrices = standing.beside_matrices && !is_oam(preset) &&
                                 key != "weight_decay" && preset.own.contains(key);
    if (is_oam(preset)) value = defaults.find(key);
    if (defaults.adamw.contains(key)) value = defaults.adamw.at(key);
    if (given.given.contains(key) && !is_for_matrices) value = given.given.at(key);
    if (given.adamw.contains(key)) value = given.adamw.at(key);
  }
  return adam;
}

/// Reads an option if the optimizer has it.
template <class T>
void read(const OptionValues& options, const char* key, T& field) {
  if (options.given.contains(key)) field = options.get<T>(key);
}

RuleSettings rule_settings(const OptionValues& options, const std::string& rule) {
  RuleSettings settings;
  settings.rule = rule;
  const auto [beta1, beta2] = options.get<Betas>("betas");
  settings.betas = {beta1, beta2};
  settings.potential = options.potential;
  read(options, "lr_ratio", settings.lr_ratio);
  read(options, "weight_decay", settings.weight_decay);
  read(options, "momentum", settings.momentum);
  read(options, "nesterov", settings.nesterov);
  read(options, "eps", settings.eps);
  read(options, "ns_steps", settings.ns_steps);
  read(options, "ns_coefficients", settings.ns_coefficients);
  read(options, "ns_dtype", settings.ns_dtype);
  read(options, "adjust_lr_fn", settings.adjust_lr_fn);
  read(options, "blocks", settings.blocks);
  read(options, "basis", settings.basis);
  read(options, "attention_momentum", settings.attention_momentum);
  read(options, "bias_correction", settings.bias_correction);
  return settings;
}

}  // namespace

const Preset& preset_of(const OptionValues& options) {
  static const auto presets = make_presets();
  return presets.at(options.optimizer);
}

void check_defaults(const OptionValues& defaults) {
  const Preset& preset = preset_of(defaults);
  for (const auto& [key, value] : adamw_defaults()) {
    TORCH_CHECK_VALUE(preset.own.contains(key) || !defaults.given.contains(key), defaults.optimizer,
                      " has no ", key, ", but got ", defaults.find(key),
                      "; to set AdamW's, use adamw(AdamWOverrides().", key, "(...))");
  }
  for (const auto& rule : {preset.own_rule, preset.adam_rule}) {
    Treatment treatment;
    treatment.rules = {rule};
    to_engine(complete_options(OptionValues(defaults.optimizer), defaults, treatment, {}));
  }
}

OptionValues with_group_keys(OptionValues given, const OptionValues& defaults) {
  for (const auto& [key, value] : group_keys()) {
    if (defaults.given.contains(key)) given.given.emplace(key, defaults.given.at(key));
  }
  return given;
}

OptionValues complete_options(const OptionValues& given, const OptionValues& defaults,
                              const Treatment& treatment, Standing standing) {
  const Preset& preset = preset_of(defaults);
  TORCH_CHECK_VALUE(!is_oam(preset) || (given.adamw.empty() && defaults.adamw.empty()),
                    "OAM takes no adamw overrides: its own lr, betas, eps and weight_decay are "
                    "those of its Adam");
  const Rates rates = rates_of(given, defaults, treatment.rules);
  Values adam = adam_options(given, defaults, standing);
  adam["lr_ratio"] = rates.adam_ratio;

  OptionValues options(defaults.optimizer);
  options.stage = OptionValues::Stage::Routed;
  options.potential = given.potential ? given.potential : defaults.potential;
  options.given = overlay(overlay(preset.all, defaults.given), given.given);
  options.set("rule", treatment.rules);
  options.set("layout", treatment.layout);
  options.set("transposed", treatment.transposed);
  options.set("split", treatment.split);
  options.set("lr", rates.lr);
  options.set("lr_ratio", rates.own_ratio);
  if (!has(treatment.rules, preset.own_rule)) {
    options.given = overlay(options.given, adam);
    return options;
  }

  // OAM's decay is Adam's, unless it is set on a group that asks for the attention rule alone.
  const auto asked = given.get<Rules>("rule");
  const bool asks_for_decay =
      !asked.empty() && !has(asked, "adam") && given.given.contains("weight_decay");
  if (is_oam(preset) && !asks_for_decay) options.set("weight_decay", 0.0);
  if (has(treatment.rules, preset.adam_rule)) {
    // Where the matrix rule does not read betas, the group's getter and setter reach Adam's.
    if (is_oam(preset) || !preset.own.contains("betas")) {
      options.given["betas"] = adam.extract("betas").mapped();
    }
    options.adam_part = overlay(adam, given.adam_part);
  }
  return options;
}

engine::Group to_engine(const OptionValues& options) {
  const Preset& preset = preset_of(options);
  OptionValues adam = options;
  adam.given = overlay(std::move(adam.given), options.adam_part);

  GroupSettings settings;
  for (const std::string& rule : options.get<Rules>("rule")) {
    TORCH_CHECK_VALUE(rule == preset.own_rule || rule == preset.adam_rule, "rule must be \"",
                      preset.own_rule, "\" or \"", preset.adam_rule, "\", but got \"", rule, "\"");
    settings.rules.push_back(rule_settings(rule == preset.own_rule ? options : adam, rule));
  }
  read(options, "lr", settings.lr);
  read(options, "split", settings.split);
  read(options, "layout", settings.layout);
  read(options, "transposed", settings.transposed);
  read(options, "maximize", settings.maximize);
  read(options, "fused", settings.fused);
  read(options, "stochastic_rounding", settings.stochastic_rounding);
  read(options, "seed", settings.seed);
  read(options, "warmup_steps", settings.warmup_steps);
  read(options, "max_grad_norm", settings.max_grad_norm);
  return make_group(settings);
}

}  // namespace rankone::optim

namespace rankone::detail {

using Triples = std::vector<std::vector<double>>;

const c10::IValue& OptionValues::find(std::string_view key) const {
  const auto found = given.find(key);
  return found != given.end() ? found->second : optim::preset_of(*this).all.at(std::string(key));
}

template <>
NewtonSchulzCoefficients OptionValues::get(std::string_view key) const {
  const c10::IValue& value = find(key);
  if (value.isString()) return value.toStringRef();
  std::vector<Quintic> steps;
  for (const auto& step : value.to<Triples>())
    steps.push_back({step.at(0), step.at(1), step.at(2)});
  return steps;
}

template <>
void OptionValues::set(const std::string& key, NewtonSchulzCoefficients value) {
  if (const auto* name = std::get_if<std::string>(&value)) return set(key, *name);
  Triples steps;
  for (const Quintic& step : std::get<1>(value)) steps.emplace_back(step.begin(), step.end());
  set(key, steps);
}

}  // namespace rankone::detail
