#pragma once

#include "engine/group.h"

namespace rankone::engine {

/// False for a frozen weight, which may be anything, such as the integers of a quantized model.
bool may_be_trained(const Weight& weight);

/// Throws, naming the weight, if its shape does not suit the group, or if the state that it has
/// does not suit it. Gradients are not looked at.
void check_group(const Group& group);

/// check_group for the weights that have a gradient, and a check of those gradients.
void check_step(const Group& group);

}  // namespace rankone::engine
