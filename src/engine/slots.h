#pragma once

#include <c10/util/FunctionRef.h>

#include <span>
#include <tuple>
#include <vector>

#include "engine/pieces.h"

// What a step does to slots before and after their jobs.
namespace rankone::engine {

/// Whether the kernels cannot take the slot's tensors as they are.
bool needs_staging(const Weight& slot);

/// The slot with contiguous copies in place of such tensors.
Weight staged(Weight slot);

/// Copies what the step wrote back from a staged slot.
void unstage(const Weight& copy, const Weight& original);

/// Equal for slots that can be in one job.
std::tuple<at::Device, at::ScalarType, at::ScalarType> kind_of(const Weight* slot);

void for_each_kind(std::vector<const Weight*> slots,
                   c10::function_ref<void(std::span<const Weight* const>)> visit);

/// A job for slots of this one's kind, with no pieces yet.
Job job_for(const Weight& slot, const Group& group, const Rule& rule, const LossScale& loss_scale);

/// Advances the step counts and version counters of slots of one kind.
void count_step(std::span<const Weight* const> slots, const LossScale& loss_scale);

}  // namespace rankone::engine
