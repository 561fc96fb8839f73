#pragma once

#include <exception>
#include <span>

#include "presets/ratios.h"

// At each step, turns the user's groups and their weights' routes into what the engine takes.
namespace rankone::presets {

struct Member {
  engine::Weight weight;
  const routing::Route* route;
};

struct UserGroup {
  Settings settings;
  std::vector<Member> members;
  /// The routes of the group's weights that other ranks' optimizers step. The rates count them in.
  std::vector<const routing::Route*> elsewhere;
  at::Tensor device_lr;    ///< If defined, it replaces the settings' `lr`.
  at::Tensor device_peak;  ///< Beside the origin's, once a rate has been on a device.
  bool is_on_ranks = false;
  bool is_refused = false;  ///< Its settings could not be read.
};

struct EngineGroups {
  struct Source {
    size_t position;  ///< Of the user's group.
    routing::Treatment treatment;
  };

  std::vector<engine::Group>
      groups;  ///< One for each way in which a user's group has weights step.
  std::vector<Source> sources;
  std::vector<Rate> peaks;  ///< For each of the user's groups to keep, once the step is taken.
  std::vector<Rate> earlier_peaks;  ///< The same, before this step.
};

/// Takes the members' weights. With `refusal`, an error goes there instead of being thrown, and the
/// weights are still listed, so that other ranks can be told.
EngineGroups engine_groups(std::span<UserGroup> groups, std::exception_ptr* refusal = nullptr);

/// Throws on a bad setting, whichever weights the group has.
void check_settings(const Settings& group);

/// A weight's route under its group's `rule`, `layout`, `split` and `transposed` as they are now.
routing::Treatment treatment_in(const Settings& group, routing::Treatment routed);

/// A step that the device skips must not raise a peak that is kept there.
void take_back_peaks_if_skipped(EngineGroups& made, const at::Tensor& found_inf);

}  // namespace rankone::presets
