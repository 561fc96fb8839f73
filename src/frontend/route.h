#pragma once

#include "frontend/facts.h"
#include "presets/groups.h"

namespace rankone::frontend {

/// What an optimizer remembers of how it routed a weight.
struct Route {
  Weight weight;
  std::vector<std::string> rules;
  std::string reason;
  /// Which of the user's groups first listed it, and where. Checkpoints know a weight by this.
  std::vector<int64_t> listed;
};

/// The user's groups of one call, kept so that they can be routed as an old checkpoint was.
struct Addition {
  std::vector<std::shared_ptr<const std::vector<Weight>>> weights;
  std::vector<presets::Settings> settings;
  std::optional<size_t> replaced;  ///< The group that was given new options.

  presets::CompleteGroups complete(const presets::Settings& defaults, bool is_whole_optimizer,
                                   bool as_version_1 = false) const {
    std::vector<presets::GivenGroup> given;
    for (size_t source = 0; source < weights.size(); ++source) {
      given.push_back({{}, settings[source]});
      for (const Weight& weight : *weights[source]) given.back().weights.push_back(weight.facts);
    }
    return presets::complete_groups(given, defaults, is_whole_optimizer, routing::Language::Cpp,
                                    as_version_1);
  }
};

}  // namespace rankone::frontend
