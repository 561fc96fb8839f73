#pragma once

#include <exception>
#include <span>

#include "engine/group.h"

namespace rankone::engine::distributed {

/// check_step for every group. Where a step may communicate and that costs no wait for a device,
/// all ranks throw if one does, or if they differ in their settings or in which weights have
/// gradients.
void check_step_together(std::span<const Group> groups, bool overflowed,
                         std::exception_ptr failure);

}  // namespace rankone::engine::distributed
