#include "presets/engine_groups.h"

#include <ATen/ops/view_as_real.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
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

/// Adam's betas, eps or weight_decay for a role, by the order in docs/api.md.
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

/// The highest rates that a group's ratios may follow.
struct Peaks {
  Rate own;
  Rate leading;
};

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

/// With no weights yet.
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

/// Leaves out what makes no difference in this group, so that more weights step together.
Treatment as_it_matters(const Settings& group, Treatment treatment) {
  const std::string role = name_of(treatment.role);
  const auto has_role = [&](const Values& overrides) {
    const auto first = overrides.lower_bound(role + '.');
    return first != overrides.end() && first->first.starts_with(role + '.');
  };
  treatment.is_undecayed = treatment.is_undecayed && !adam_override(group, role, "weight_decay") &&
                           adam_setting(group, role, "weight_decay").toDouble() != 0;
  if (!has_role(group.adamw) && !has_role(origin_of(group).adamw)) {
    treatment.role = routing::Role::Matrix;
  }
  // To an entrywise rule, three dimensions are no more ambiguous than any other number.
  const Preset& preset = preset_named(group.optimizer);
  if (!treatment.layout &&
      (preset.takes == routing::Takes::Everything || treatment.rules == Rules{preset.adam.name})) {
    treatment.layout = "flatten";
  }
  treatment.is_low_rank = treatment.is_low_rank && has_low_rank_rule(group);
  return treatment;
}

struct Part {
  Treatment treatment;
  std::vector<Member*> members;
};

/// The optimizer's own rule first. The order is the same on ranks that hold different weights.
std::vector<Part> parts_of(UserGroup& group) {
  std::vector<Part> parts;
  std::vector<std::pair<const Treatment*, size_t>> seen;
  for (Member& member : group.members) {
    const Treatment& routed = member.route->treatment;
    auto known =
        std::ranges::find_if(seen, [&](const auto& each) { return *each.first == routed; });
    if (known == seen.end()) {
      Treatment treatment = as_it_matters(group.settings, treatment_in(group.settings, routed));
      const size_t position = std::ranges::find(parts, treatment, &Part::treatment) - parts.begin();
      if (position == parts.size()) parts.push_back({std::move(treatment)});
      known = seen.insert(known, {&routed, position});
    }
    parts[known->second].members.push_back(&member);
  }
  const Rules adam{preset_named(group.settings.optimizer).adam.name};
  std::ranges::sort(parts, {}, [&](const Part& part) {
    return std::pair(part.treatment.rules == adam, part.treatment.tied());
  });
  return parts;
}

void check_not_flattened(const Member& member) {
  const engine::Weight& weight = member.weight;
  TORCH_CHECK_VALUE(
      weight.whole_sizes().size() > 1 || !weight.grad.defined() || member.route->is_vector,
      weight.name, " has shape ", weight.whole_sizes(),
      ", but its rule needs the matrices that the optimizer was built with. Something ",
      "has replaced them by a flat vector, in a way that rankone does not know. Use FSDP2, ",
      "DeepSpeed, or DDP with process_group.");
}

engine::Weight take_weight(Member& member, bool is_entrywise) {
  engine::Weight weight = std::move(member.weight);
  weight.stream = member.route->stream;
  if (weight.param.is_complex() && is_entrywise && !weight.is_shard()) {
    weight.param = at::view_as_real(weight.param);
    if (weight.grad.defined() && weight.grad.is_complex()) {
      weight.grad = at::view_as_real(weight.grad.resolve_conj());
    }
  }
  return weight;
}

Rate peak_after_this_step(const UserGroup& group, const Rate& before) {
  if (!group.device_lr.defined()) return larger(before, {group.settings.get<double>("lr")});
  return larger(before, {0, group.device_lr.detach().to(at::kFloat).squeeze()});
}

}  // namespace

Treatment treatment_in(const Settings& group, Treatment routed) {
  const Preset& preset = preset_named(group.optimizer);
  const Rules asked = rules_asked(group);
  if (!asked.empty()) {
    // Routing may have cut a weight that asked for one rule.
    if (asked.size() != routed.rules.size() && routed.rules.size() > 1) routed.split.clear();
    routed.rules = asked;
  } else if (routed.rules == Rules{preset.adam.name}) {
    return routed;
  }
  if (const auto& layout = group.find("layout"); !layout.isNone())
    routed.layout = layout.toStringRef();
  if (group.given.contains("transposed")) routed.transposed = group.get<bool>("transposed");
  const auto split = group.get<std::vector<int64_t>>("split");
  if (!split.empty() && (!asked.empty() || routed.rules.size() == 1)) {
    routed.split = split;
    routed.split_of = group.get<std::vector<int64_t>>("split_of");
  }
  if (routed.split.empty()) routed.split_of.clear();
  return routed;
}

void check_settings(const Settings& group) {
  const Preset& preset = preset_named(group.optimizer);
  check_ranges(group);
  split_attention_of(group);
  const Rules asked = rules_asked(group);
  const Treatment both{asked.empty() ? Rules{preset.own.name, preset.adam.name} : asked};
  engine_group(group, treatment_in(group, both), {}, {});
}

EngineGroups engine_groups(std::span<UserGroup> groups, std::exception_ptr* refusal) {
  const auto attempt = [&](UserGroup& group, const auto& work) {
    try {
      if (!group.is_refused) work();
    } catch (const c10::Error&) {
      if (refusal == nullptr) throw;
      if (!*refusal) *refusal = std::current_exception();
      group.is_refused = true;
    }
  };
  EngineGroups made;
  made.peaks.resize(groups.size());
  made.earlier_peaks.resize(groups.size());
  std::vector<std::vector<Part>> parts(groups.size());
  std::optional<Rate> leading;
  for (size_t i = 0; i < groups.size(); ++i) {
    attempt(groups[i], [&] {
      const Preset& preset = preset_named(groups[i].settings.optimizer);
      check_ranges(groups[i].settings);
      parts[i] = parts_of(groups[i]);
      made.earlier_peaks[i] = {origin_of(groups[i].settings).peak_lr, groups[i].device_peak};
      made.peaks[i] = peak_after_this_step(groups[i], made.earlier_peaks[i]);
      const auto leads_here = [&](const Part& part) { return leads(preset, part.treatment); };
      const auto leads_elsewhere = [&](const routing::Route* route) {
        return leads(preset, treatment_in(groups[i].settings, route->treatment));
      };
      if (std::ranges::any_of(parts[i], leads_here) ||
          std::ranges::any_of(groups[i].elsewhere, leads_elsewhere)) {
        leading = larger(leading.value_or(Rate()), made.peaks[i]);
      }
    });
  }
  for (size_t i = 0; i < groups.size(); ++i) {
    UserGroup& group = groups[i];
    const Peaks peaks{made.peaks[i], leading.value_or(made.peaks[i])};
    std::vector<engine::Group> own;
    attempt(group, [&] {
      for (const Part& part : parts[i]) {
        own.push_back(engine_group(group.settings, part.treatment, peaks, group.device_lr));
        if (std::ranges::all_of(own.back().rules, &engine::Rule::is_entrywise)) continue;
        for (const Member* member : part.members) check_not_flattened(*member);
      }
    });
    if (group.is_refused) {
      own.assign(1, {});
      parts[i].assign(1, {});
      for (Member& member : group.members) parts[i].front().members.push_back(&member);
    }
    const bool describes = group.is_on_ranks && !group.is_refused;
    const std::string settings = describes ? describe(group.settings, i) : "";
    for (size_t p = 0; p < own.size(); ++p) {
      engine::Group& next = made.groups.emplace_back(std::move(own[p]));
      const bool is_entrywise = std::ranges::all_of(next.rules, &engine::Rule::is_entrywise);
      next.weights.reserve(parts[i][p].members.size());
      for (Member* member : parts[i][p].members)
        next.weights.push_back(take_weight(*member, is_entrywise));
      if (describes) next.description = settings + describe(parts[i][p].treatment);
      made.sources.push_back({i, std::move(parts[i][p].treatment)});
    }
  }
  return made;
}

void take_back_peaks_if_skipped(EngineGroups& made, const at::Tensor& found_inf) {
  if (!found_inf.defined() || found_inf.is_cpu()) return;
  for (size_t i = 0; i < made.peaks.size(); ++i) {
    const Rate& earlier = made.earlier_peaks[i];
    at::Tensor& peak = made.peaks[i].on_device;
    if (!peak.defined()) continue;
    const at::Tensor is_taken = found_inf.to(peak.device(), at::kFloat, true).eq(0).squeeze();
    peak = earlier.on_device.defined() ? peak.where(is_taken, earlier.on_device)
                                       : peak.masked_fill(is_taken.logical_not(), 0);
  }
}

}  // namespace rankone::presets
