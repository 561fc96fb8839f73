#pragma once

#include "presets/ratios.h"

// From a user's settings to the rules that the engine runs, and their rates.
namespace rankone::presets {

/// The highest rates that a group's ratios may follow.
struct Peaks {
  Rate own;
  Rate leading;
};

/// For the weights of a user's group that have one treatment. It holds none of them yet.
engine::Group engine_group(const Settings& settings, const routing::Treatment& treatment,
                           const Peaks& peaks, const at::Tensor& device_lr);

/// Adam's betas, eps or weight_decay for a role, by the order in docs/groups.md.
const c10::IValue& adam_setting(const Settings& group, const std::string& role,
                                const std::string& key);

}  // namespace rankone::presets
