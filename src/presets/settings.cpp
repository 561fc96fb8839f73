#include "presets/settings.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "linalg/checks.h"

namespace rankone::presets {
namespace {

using BetaPair = std::tuple<double, double>;

void check_fraction(std::string_view name, std::string_view index, double value) {
  TORCH_CHECK_VALUE(value >= 0 && value < 1, name, index,
                    " must be at least 0 and below 1, but got ", value);
}

void check_range(std::string_view name, Kind kind, const c10::IValue& value) {
  if (kind == Kind::Rate) linalg::check_non_negative(name, value.toDouble());
  if (kind == Kind::Fraction) check_fraction(name, "", value.toDouble());
  if (kind == Kind::Betas) {
    const auto [beta1, beta2] = value.to<BetaPair>();
    check_fraction(name, "[0]", beta1);
    check_fraction(name, "[1]", beta2);
  }
  TORCH_CHECK_VALUE(kind != Kind::Count || value.toInt() >= 0, name,
                    " must be at least 0, but got ", value);
  TORCH_CHECK_VALUE(kind != Kind::Limit || value.isNone() || value.toDouble() > 0, name,
                    " must be above 0, but got ", value.toDouble());
}

engine::Layout layout_of(const std::optional<std::string>& name) {
  if (!name) return engine::Layout::Unset;
  if (name == "flatten") return engine::Layout::Flatten;
  TORCH_CHECK_VALUE(name == "stack", "layout must be 'flatten' or 'stack', but got '", *name, "'");
  return engine::Layout::Stack;
}

std::optional<at::ScalarType> state_dtype_of(const Settings& settings) {
  const auto dtype = settings.get<std::optional<at::ScalarType>>("state_dtype");
  if (!dtype || dtype == at::kFloat) return {};
  TORCH_CHECK_VALUE(dtype == at::kBFloat16 || dtype == at::kChar,
                    "state_dtype must be float32, bfloat16 or int8, but got ",
                    c10::getDtypeNames(*dtype).first);
  return dtype;
}

engine::Rule make_rule(const Rule& row, const Settings& settings) {
  engine::Rule rule = row.make(settings);
  rule.lr_ratio = settings.get<double>("lr_ratio");
  rule.weight_decay = settings.get<double>("weight_decay");
  return rule;
}

engine::Rule make_adam(const Preset& preset, const Settings& group, bool is_a_part) {
  Settings part(group.optimizer);
  if (is_a_part) part.given = overlay(group.given, group.adam_part);
  engine::Rule rule = make_rule(preset.adam, is_a_part ? part : group);
  // A scheduler cycles the optimizer's own kind of momentum, and Adam's first beta follows.
  if (group.given.contains("max_momentum")) {
    rule.beta1 = group.given.contains("momentum") ? group.get<double>("momentum")
                                                  : std::get<0>(group.get<BetaPair>("betas"));
  }
  return rule;
}

std::string text_of(const c10::IValue& value, Kind kind) {
  if (kind == Kind::OptionalDtype && value.isInt()) return c10::toString(value.toScalarType());
  if (value.isInt()) return std::to_string(value.toInt());
  if (value.isBool()) return value.toBool() ? "True" : "False";
  if (value.isNone()) return "None";
  if (value.isString()) return value.toStringRef();
  if (!value.isDouble()) return c10::str(value);
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), &digits.back(), value.toDouble()).ptr};
}

}  // namespace

Values overlay(Values below, const Values& above) {
  for (const auto& [key, value] : above) below[key] = value;
  return below;
}

bool uses(const Rules& rules, const Rule& rule) {
  return std::ranges::find(rules, rule.name) != rules.end();
}

std::string without_role(const std::string& key) { return key.substr(key.find('.') + 1); }

routing::SplitAttention split_attention_of(const Settings& settings) {
  using enum routing::SplitAttention;
  if (!preset_named(settings.optimizer).all.contains("split_attention")) return No;
  const auto name = settings.get<std::optional<std::string>>("split_attention");
  TORCH_CHECK_VALUE(!name || name == "qkv" || name == "heads",
                    "split_attention must be 'qkv' or 'heads', but got '", *name, "'");
  return !name ? No : name == "qkv" ? Qkv : Heads;
}

void check_ranges(const Settings& settings) {
  const Preset& preset = preset_named(settings.optimizer);
  for (const auto& [key, value] : settings.given) check_range(key, preset.all.at(key).kind, value);
  for (const Values* nested : {&settings.adamw, &settings.adam_part}) {
    for (const auto& [key, value] : *nested) {
      check_range(preset.adam.name + "'s " + key, preset.all.at(without_role(key)).kind, value);
    }
  }
  for (const std::string& rule : settings.get<Rules>("rule")) {
    TORCH_CHECK_VALUE(rule == preset.own.name || rule == preset.adam.name, "rule must be '",
                      preset.own.name, "' or '", preset.adam.name,
                      "', or one of those a part, but got '", rule, "'");
  }
}

engine::Group to_engine(const Settings& settings) {
  check_ranges(settings);
  const Preset& preset = preset_named(settings.optimizer);
  const auto rules = settings.get<Rules>("rule");
  engine::Rule own;
  engine::Rule adam;
  if (uses(rules, preset.own)) own = make_rule(preset.own, settings);
  if (uses(rules, preset.adam)) adam = make_adam(preset, settings, rules.size() > 1);

  engine::Group group;
  for (const auto& rule : rules) group.rules.push_back(rule == preset.own.name ? own : adam);
  group.momentum_name = (uses(rules, preset.adam) ? preset.adam : preset.own).momentum_name;
  const auto read = [&]<class T>(std::string_view key, T& field) {
    if (preset.all.contains(key)) field = settings.get<T>(key);
  };
  read("lr", group.lr);
  read("split", group.split);
  read("split_of", group.split_of);
  read("cautious_decay", group.cautious_decay);
  read("transposed", group.transposed);
  read("maximize", group.maximize);
  read("fused", group.fused);
  read("seed", group.seed);
  read("warmup_steps", group.warmup_steps);
  read("max_grad_norm", group.max_grad_norm);
  if (std::isinf(group.max_grad_norm.value_or(0))) group.max_grad_norm.reset();
  group.layout = layout_of(settings.get<std::optional<std::string>>("layout"));
  group.stochastic_rounding = settings.get<std::optional<bool>>("stochastic_rounding") != false;
  group.state_dtype = state_dtype_of(settings);
  TORCH_CHECK_VALUE(group.split_of.empty() || group.split_of.size() == group.split.size(),
                    "split_of must have a size for each part of split, but has ",
                    group.split_of.size(), " for ", group.split.size());
  return group;
}

void check_not_flattened(const engine::Group& group,
                         const std::function<bool(const engine::Weight&)>& was_a_vector) {
  if (std::ranges::all_of(group.rules, &engine::Rule::is_entrywise)) return;
  for (const engine::Weight& weight : group.weights) {
    TORCH_CHECK_VALUE(
        weight.whole_sizes().size() > 1 || !weight.grad.defined() || was_a_vector(weight),
        weight.name, " has shape ", weight.whole_sizes(),
        ", but its group's rule needs the matrices that the optimizer was built with. Something ",
        "has replaced them by a flat vector, as DeepSpeed's ZeRO and FSDP1 do. Use FSDP2, or DDP ",
        "with process_group.");
  }
}

std::string describe(const Settings& group) {
  const Preset& preset = preset_named(group.optimizer);
  std::string text;
  for (const auto& [key, option] : preset.all) {
    text += key + '=' + text_of(group.find(key), option.kind) + '\n';
  }
  for (const auto& [key, value] : group.adam_part) {
    text += preset.adam.name + "'s " + key + '=' +
            text_of(value, preset.all.at(without_role(key)).kind) + '\n';
  }
  return group.potential ? text + "potential=" + group.potential->name() + '\n' : text;
}

void check_saved(const Settings& group) {
  const Preset& preset = preset_named(group.optimizer);
  const auto rules = group.get<Rules>("rule");
  Rules missing;
  const auto look_for = [&](const Options& options) {
    for (const auto& [key, option] : options) {
      const bool is_held = group.given.contains(key) || group.adam_part.contains(key);
      if (!is_held && !option.is_optional && !option.is_of_process) missing.push_back(key);
    }
  };
  look_for({{"lr", preset.rates.at("lr")}});
  look_for(group_keys());
  look_for(preset.shared);
  for (const Rule* rule : {&preset.own, &preset.adam}) {
    if (uses(rules, *rule)) look_for(rule->options);
  }
  TORCH_CHECK_VALUE(missing.empty(), "the checkpoint's ", c10::Join("/", rules),
                    " group lacks the settings ", c10::Join(", ", missing));
}

}  // namespace rankone::presets
