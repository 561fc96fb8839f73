#pragma once

#include <c10/util/FunctionRef.h>

#include <span>

#include "engine/step.h"

// The step for slots that have a sharding. docs/distributed.md describes it.
namespace rankone::engine::distributed {

void check_group(const Group& group);

/// `refusal` is an error in this rank's settings, which the other ranks learn of before it is
/// thrown.
void step(std::span<Group> groups, const LossScale& loss_scale = {},
          const std::exception_ptr& refusal = nullptr);

/// Throws, naming the parameter, unless the weight is this rank's shard and the group's rules can
/// work on such shards.
void check_sharding(const Weight& slot, const Group& group);

/// check_step for every group. Where a step may communicate and that costs no wait for a device,
/// all ranks throw if one does, or if they differ in which parameters have gradients.
void check_step_together(std::span<const Group> groups, bool overflowed);

/// False for a slot that steps as it would in one process.
bool is_shared(const Weight& slot, const Group& group);

/// Steps the shared slots that have a gradient, and runs `other_work` while it waits for others.
void step_shared(std::span<const Group> groups, const LossScale& loss_scale,
                 c10::function_ref<void()> other_work);

}  // namespace rankone::engine::distributed
