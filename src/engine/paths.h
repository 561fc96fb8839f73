#pragma once

#include "engine/pieces.h"
#include "kernels/backend.h"

// The two ways to run a job. Neither advances the step counts.
namespace rankone::engine {

/// The most batch-sized temporaries that ATen code keeps alive at once, with room to spare.
inline constexpr int64_t kLiveCopies = 7;

/// Runs a job that has pieces, on the path that its group and device call for.
void run_job(Job job);

/// Runs one pass on pieces of one shape. A measuring pass writes a float64 norm for each piece into
/// `values`; LookAhead writes their look-aheads there, unscaled; Apply reads their directions.
void run_pass(Job job, kernels::Pass pass, const at::Tensor& values);

/// Plain batched ATen, for any device. It is the reference for the other.
void run_portable(Job job);
void run_portable_pass(const Job& job, kernels::Pass pass, const at::Tensor& values);

void run_fused(Job job, const kernels::Backend& backend);
void run_fused_pass(Job job, const kernels::Backend& backend, kernels::Pass pass,
                    const at::Tensor& values);

/// One array of pieces of one shape, as a new batch in the state's dtype.
at::Tensor copies_of(std::span<const Piece> pieces, at::Tensor Weight::* array);

/// Their gradients as a step uses them: unscaled, negated to maximize, and clipped.
at::Tensor gradients_of(const Job& job, std::span<const Piece> pieces);

/// From the momentum as it is before the step.
at::Tensor look_ahead_of(const Rule& rule, const at::Tensor& momentum, const at::Tensor& grad);

/// Throws if the potential's directions are not shaped like the batch.
at::Tensor checked_directions(const Potential& potential, const at::Tensor& batch,
                              const Draws& draws);

/// The rule's directions for a batch of stored matrices, in the same orientation.
at::Tensor directions_of(const Job& job, const at::Tensor& stored, const Draws& draws);

}  // namespace rankone::engine
