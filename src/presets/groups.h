#pragma once

#include <span>

#include "presets/settings.h"

// How the user's groups become complete ones, in both front ends.
namespace rankone::presets {

struct GivenGroup {
  std::vector<routing::Facts> weights;
  Settings settings;  ///< Only what was set on the group.
};

struct CompleteGroup {
  size_t source;  ///< The user's group that it came from.
  Settings settings;
  routing::Group routed;
};

struct CompleteGroups {
  /// The user's groups keep their positions, and what routing takes out of them follows.
  std::vector<CompleteGroup> groups;
  std::vector<std::string> doubts;  ///< Warnings, each to follow the optimizer's name.
};

/// Throws if an optimizer's own settings are bad, whether or not any group would use them.
void check_defaults(const Settings& defaults);

/// `as_version_1` gives the groups of libtorch's first archives, which do not say what they hold.
CompleteGroups complete_groups(std::span<const GivenGroup> given, const Settings& defaults,
                               bool is_whole_optimizer, routing::Language language,
                               bool as_version_1 = false);

}  // namespace rankone::presets
