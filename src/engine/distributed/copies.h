#pragma once

#include <span>

#include "engine/group.h"

namespace rankone::engine::distributed {

/// A collective. Ranks share out the work on weights that they all hold, so those and their
/// gradients must be the same everywhere. At a weight's first step, all ranks throw unless they
/// are. That waits for the device, once.
void compare_copies(std::span<const Group> groups);

}  // namespace rankone::engine::distributed
