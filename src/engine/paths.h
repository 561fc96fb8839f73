#pragma once

#include "engine/pieces.h"
#include "kernels/backend.h"

// The two ways to run a job. Neither advances the step counts.
namespace rankone::engine {

/// The most batch-sized temporaries that ATen code keeps alive at once, with room to spare.
inline constexpr int64_t kLiveCopies = 7;

/// Plain batched ATen, for any device. It is the reference for the other.
void run_portable(Job job);

void run_fused(Job job, const kernels::Backend& backend);

/// The rule's directions for a batch of stored matrices, in the same orientation.
at::Tensor directions_of(const Job& job, const at::Tensor& stored, const Draws& draws);

}  // namespace rankone::engine
