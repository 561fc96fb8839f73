#pragma once

#include <rankone/detail/option_values.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/group.h"

namespace rankone::optim {

using detail::OptionValues;
using detail::Values;

/// An optimizer's two rules and its defaults.
struct Preset {
  std::string own_rule;
  std::string adam_rule;
  Values own;  ///< The options that it takes, beyond those that all take.
  Values all;  ///< Every option, including those that it only hands to its Adam.
};

const Preset& preset_of(const OptionValues& options);

/// What the weights of one group have in common.
struct Treatment {
  std::vector<std::string> rules;  ///< One, or one for each part of `split`.
  std::optional<std::string> layout;
  bool transposed = false;
  std::vector<int64_t> split;

  bool is_adam() const { return rules.size() == 1 && (rules[0] == "adamw" || rules[0] == "adam"); }
  bool operator==(const Treatment&) const = default;
};

/// Throws if an optimizer's own options are bad, whether or not any group would use them.
void check_defaults(const OptionValues& defaults);

/// A user's group options, with the group keys that were set on the whole optimizer.
OptionValues with_group_keys(OptionValues given, const OptionValues& defaults);

/// Where a group stands among those that were made from one user's group.
struct Standing {
  bool beside_matrices = false;  ///< One of them is not Adam's.
  bool holds_vectors = false;    ///< It is AdamW's group for tensors of fewer than two dimensions.
};

/// A group's complete options: its rules' defaults under what the user meant for those rules.
OptionValues complete_options(const OptionValues& given, const OptionValues& defaults,
                              const Treatment& treatment, Standing standing);

/// Complete options in the engine's terms, with no slots yet. Throws on a bad option.
engine::Group to_engine(const OptionValues& options);

}  // namespace rankone::optim
