#pragma once

#include <c10/util/FunctionRef.h>

#include <exception>
#include <span>

#include "engine/distributed/first_error.h"
#include "engine/group.h"

namespace rankone::engine::distributed {

/// check_step for every group, and then `prepare`. All ranks throw if one does, or if they differ
/// in their settings or, where the step communicates, in which weights have gradients.
void check_step_together(std::span<const Group> groups, bool overflowed,
                         const std::exception_ptr& refusal, c10::function_ref<void()> prepare);

/// On several ranks, a user's potential runs in the middle of the step.
bool may_fail_midway(std::span<const Group> groups);

/// A collective, at the end of such a step: all ranks throw if one has kept an error.
void raise_together(std::span<const Group> groups, FirstError& failure);

}  // namespace rankone::engine::distributed
