#pragma once

#include <span>

#include "presets/settings.h"

// Learning rates as users choose and read them.
namespace rankone::presets {

/// The matrices' rate that from_adamw takes when it is given none. `defaults` has AdamW's lr.
double default_matrix_lr(const Settings& defaults);

struct RatedGroup {
  Settings settings;
  std::string name;       ///< The user's, if any.
  double initial_lr = 0;  ///< A scheduler's, if any.
  int64_t steps = 0;      ///< Taken so far. Only a warm-up needs them.
};

/// The rate of each rule of each group in its next step. Groups that have the same name and are
/// bound to step alike share an entry; a name that is taken gets the group's position.
std::vector<std::pair<std::string, double>> rates_of(std::span<const RatedGroup> groups);

}  // namespace rankone::presets
