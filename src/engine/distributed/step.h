#pragma once

#include <exception>
#include <span>

#include "engine/group.h"

// What the front ends call, with one process or many. docs/distributed.md describes the latter.
namespace rankone::engine::distributed {

/// engine::check_group, and that each weight is a shard that the group's rules can work on.
void check_group(const Group& group);

/// One optimizer step. Every group is checked before anything changes. With shardings, it is a
/// collective. `refusal` is an error in this rank's settings, to tell the others of and then throw.
void step(std::span<Group> groups, const LossScale& loss_scale = {},
          const std::exception_ptr& refusal = nullptr);

}  // namespace rankone::engine::distributed
