#include "presets/engine_groups.h"

#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <utility>

#include "presets/groups.h"
#include "presets/routes.h"
#include "presets/rules.h"

namespace rankone::presets {
namespace {

using routing::Treatment;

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
