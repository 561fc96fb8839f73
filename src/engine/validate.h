#pragma once

#include "engine/step.h"

namespace rankone::engine {

bool uses_adam(const Group& group);

/// The kernels for the group's weights on `device`, or null for the portable path.
const kernels::Backend* backend_of(const Group& group, at::Device device);

/// check_group for the slots that have a gradient, and a check of those gradients.
void check_step(const Group& group);

}  // namespace rankone::engine
