#include "presets/rules.h"

#include <cmath>
#include <utility>

#include "presets/groups.h"
#include "presets/routes.h"

namespace rankone::presets {
namespace {

using routing::Treatment;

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

/// The momentum that a cyclic scheduler of torch's has written, if there is one. It writes either
/// `momentum` or the first of `betas`, and both rules follow.
std::optional<double> cycled_momentum(const Settings& group) {
  if (!group.given.contains("max_momentum")) return {};
  if (!origin_of(group).in_adamw_terms && group.given.contains("momentum")) {
    return group.get<double>("momentum");
  }
  return std::get<0>(group.get<std::tuple<double, double>>("betas"));
}

/// All but its ratio to `lr`.
engine::Rule own_rule(const Settings& group, bool is_low_rank) {
  const Preset& preset = preset_named(group.optimizer);
  const Origin& origin = origin_of(group);
  const Rules asked = rules_asked(group);
  const auto is_for_it_alone = [&](const char* key) {
    return has_own_key(origin, key) && !asked.empty() && !uses(asked, preset.adam);
  };
  engine::Rule rule;
  if (origin.in_adamw_terms) {
    Settings own(group.optimizer);
    own.potential = group.potential;
    for (const auto& [key, value] : group.given) {
      const bool is_adamws = (key == "betas" || key == "eps") && !is_for_it_alone(key.c_str());
      const bool is_read = preset.own.options.contains(key) || key == "fused" || key == "seed";
      if (is_read && !is_adamws) own.given.emplace_hint(own.given.end(), key, value);
    }
    if (is_low_rank) {
      own.set("adjust_lr_fn", "match_rms_adamw");
      // The rational form shortens the step of so few singular values by a third.
      if (own.find("polar") == "auto") own.set("polar", "newton_schulz");
    }
    const auto cycled = cycled_momentum(group);
    if (cycled) own.set("momentum", *cycled);
    rule = preset.own.make(own);
    if (cycled && preset.own.options.contains("betas")) rule.beta1 = *cycled;
  } else {
    rule = preset.own.make(group);
  }
  const bool decays = !preset.adam_leads() || is_for_it_alone("weight_decay");
  rule.weight_decay = decays ? group.get<double>("weight_decay") : 0;
  return rule;
}

engine::Rule adam_rule_of(const Settings& group, const Treatment& treatment) {
  const Preset& preset = preset_named(group.optimizer);
  const std::string role = name_of(treatment.role);
  Settings adam(group.optimizer);
  adam.given["betas"] = adam_setting(group, role, "betas");
  for (const auto& [key, option] : preset.adam.options) {
    adam.given[key] = adam_setting(group, role, key);
  }
  engine::Rule rule = preset.adam.make(adam);
  rule.beta1 = cycled_momentum(group).value_or(rule.beta1);
  rule.weight_decay = treatment.is_undecayed ? 0 : adam.get<double>("weight_decay");
  return rule;
}

/// Gives the rules of one of the engine's groups their ratios to `lr`.
class Rating {
 public:
  Rating(const Settings& group, const Treatment& treatment, const Peaks& peaks)
      : group_(group), peaks_(peaks), scale_(group.get<double>("lr_ratio")) {
    const Preset& preset = preset_named(group.optimizer);
    const std::string role = name_of(treatment.role);
    const bool has_own = uses(treatment.rules, preset.own);
    if (has_own) own_ = own_ratio(group, treatment.is_low_rank);
    if (uses(treatment.rules, preset.adam)) adam_ = adam_ratio(group, role);
    // Beside a rule, `lr_ratio` is that rule's ratio. Alone, it scales whichever applies.
    if (group.given.contains("lr_ratio") && !rules_asked(group).empty()) {
      const double start = origin_of(group).group_lr;
      const double unit = (has_own ? own_ : adam_).at(start);
      adam_ = Ratio::fixed(has_own && unit > 0 ? scale_ * adam_.at(start) / unit : scale_);
      own_ = Ratio::fixed(std::exchange(scale_, 1));
    }
    adam_scale_ = scale_;
    if (const auto* ratio = adam_override(group, role, "lr_ratio")) {
      adam_ = Ratio::fixed(ratio->toDouble());
      adam_scale_ = 1;
    }
  }

  void apply(engine::Group& group) const {
    // There is no ratio to an `lr` that has always been 0, so a rate that was given stands alone.
    const bool stands_alone =
        !group.device_lr.defined() && group.lr == 0 && (is_unreached(own_) || is_unreached(adam_));
    if (stands_alone) group.lr = 1;
    std::map<bool, std::shared_ptr<const engine::DeviceRatio>> on_device;
    for (engine::Rule& rule : group.rules) {
      const Ratio& ratio = rule.is_adam() ? adam_ : own_;
      const Rate& peak = peak_of(ratio);
      // In AdamW's terms a step decays by lr * weight_decay, whatever the matrices' rate.
      const bool spares_decay = !rule.is_adam() && origin_of(group_).in_adamw_terms;
      rule.lr_ratio = rule.is_adam() ? adam_scale_ : scale_;
      if (stands_alone) {
        rule.lr_ratio *= is_unreached(ratio) ? ratio.cap : 0;
      } else if (peak.on_device.defined() && !ratio.is_fixed) {
        auto& shared = on_device[rule.is_adam()];
        if (!shared) {
          shared = std::make_shared<engine::DeviceRatio>(
              engine::DeviceRatio{ratio.at(peak), spares_decay});
        }
        rule.device_ratio = shared;
      } else {
        const double value = ratio.at(peak.number);
        rule.lr_ratio *= value;
        if (spares_decay && value > 0) rule.weight_decay /= value;
      }
    }
  }

 private:
  const Rate& peak_of(const Ratio& ratio) const {
    return ratio.is_groups_own || origin_of(group_).is_apart ? peaks_.own : peaks_.leading;
  }

  bool is_unreached(const Ratio& ratio) const {
    const Rate& peak = peak_of(ratio);
    return std::isinf(ratio.most) && origin_of(group_).optimizer_lr == 0 && peak.number == 0 &&
           !peak.on_device.defined();
  }

  const Settings& group_;
  const Peaks& peaks_;
  Ratio own_ = Ratio::fixed(1);
  Ratio adam_ = Ratio::fixed(1);
  double scale_;
  double adam_scale_ = 1;
};

}  // namespace

const c10::IValue& adam_setting(const Settings& group, const std::string& role,
                                const std::string& key) {
  const Preset& preset = preset_named(group.optimizer);
  const Origin& origin = origin_of(group);
  if (const auto* value = adam_override(group, role, key)) return *value;
  const bool is_adams_alone =
      !origin.in_adamw_terms && !preset.arguments.contains(key) && group.given.contains(key);
  if (has_own_key(origin, key) || is_adams_alone) return group.find(key);
  if (const auto found = origin.adamw.find(key); found != origin.adamw.end()) return found->second;
  if (key == "weight_decay" || origin.in_adamw_terms || preset.adam_leads()) return group.find(key);
  return preset.adam.options.at(key).fallback;
}

engine::Group engine_group(const Settings& settings, const Treatment& treatment, const Peaks& peaks,
                           const at::Tensor& device_lr) {
  const Preset& preset = preset_named(settings.optimizer);
  const bool has_adam = uses(treatment.rules, preset.adam);
  const engine::Rule own = uses(treatment.rules, preset.own)
                               ? own_rule(settings, treatment.is_low_rank)
                               : engine::Rule();
  const engine::Rule adam = has_adam ? adam_rule_of(settings, treatment) : engine::Rule();

  engine::Group group{.split = treatment.split,
                      .split_of = treatment.split_of,
                      .layout = layout_of(treatment.layout),
                      .transposed = treatment.transposed,
                      .device_lr = device_lr};
  for (const auto& rule : treatment.rules)
    group.rules.push_back(rule == preset.own.name ? own : adam);
  group.momentum_name = (has_adam ? preset.adam : preset.own).momentum_name;
  const auto read = [&]<class T>(std::string_view key, T& field) {
    if (preset.all.contains(key)) field = settings.get<T>(key);
  };
  read("lr", group.lr);
  read("cautious_decay", group.cautious_decay);
  read("maximize", group.maximize);
  read("fused", group.fused);
  read("seed", group.seed);
  read("warmup_steps", group.warmup_steps);
  read("max_grad_norm", group.max_grad_norm);
  if (std::isinf(group.max_grad_norm.value_or(0))) group.max_grad_norm.reset();
  group.stochastic_rounding = settings.get<std::optional<bool>>("stochastic_rounding") != false;
  group.state_dtype = state_dtype_of(settings);
  TORCH_CHECK_VALUE(group.split_of.empty() || group.split_of.size() == group.split.size(),
                    "split_of must have a size for each part of split, but has ",
                    group.split_of.size(), " for ", group.split.size());
  Rating(settings, treatment, peaks).apply(group);
  return group;
}

}  // namespace rankone::presets
