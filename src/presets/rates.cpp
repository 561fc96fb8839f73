#include "presets/rates.h"

#include <algorithm>
#include <set>

namespace rankone::presets {

double default_matrix_lr(const Settings& defaults) {
  const Preset& preset = preset_named(defaults.optimizer);
  const auto lr = defaults.get<double>("lr");
  TORCH_CHECK_VALUE(lr > 0, "from_adamw needs an lr above 0, but got ", lr);
  TORCH_CHECK_VALUE(preset.matrix_rate.has_value(), preset.name,
                    "'s from_adamw needs a matrix_lr, since the size of a step depends on the "
                    "potential");
  const auto factor = defaults.given.find("adjust_lr_fn");
  if (factor != defaults.given.end() && factor->second == c10::IValue("match_rms_adamw")) return lr;
  return std::min(preset.matrix_rate->cap, preset.matrix_rate->multiple * lr);
}

std::vector<std::pair<std::string, double>> rates_of(std::span<const RatedGroup> groups) {
  std::vector<std::pair<std::string, double>> rates;
  std::set<std::string> names;
  std::set<std::string> alike;
  for (size_t position = 0; position < groups.size(); ++position) {
    const auto& [settings, own_name, initial_lr, steps] = groups[position];
    const engine::Group group = to_engine(settings);
    const auto rules = settings.get<Rules>("rule");
    const auto role = settings.get<std::optional<std::string>>("adamw_role");
    const double warmed = steps < group.warmup_steps ? static_cast<double>(steps + 1) /
                                                           static_cast<double>(group.warmup_steps)
                                                     : 1;
    for (size_t part = 0; part < rules.size(); ++part) {
      std::string name = role ? rules[part] + '/' + *role : rules[part];
      if (!own_name.empty()) name = rules.size() > 1 ? c10::str(own_name, '/', name) : own_name;
      const double ratio = group.rules[part].lr_ratio;
      const double rate = group.lr * ratio * warmed;
      // The ratio and the initial rate keep two groups apart while a warm-up has both at 0.
      if (!alike.insert(c10::str(name, ' ', rate, ' ', ratio, ' ', initial_lr)).second) continue;
      while (!names.insert(name).second) name += '/' + std::to_string(position);
      rates.emplace_back(name, rate);
    }
  }
  return rates;
}

}  // namespace rankone::presets
