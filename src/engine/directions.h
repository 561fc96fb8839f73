#pragma once

#include "engine/plan.h"

// Calls into a job's potential. Batches are oriented as stored, and shown to it as (out, in).
// Those that return directions also advance the potential's state.
namespace rankone::engine {

/// The directions for a batch's look-aheads. Throws if they are not shaped like those.
at::Tensor directions_of(const Job& job, Batch batch, const at::Tensor& look_aheads);

/// The directions from Newton-Schulz's result, which it may overwrite.
at::Tensor rescaled(const Job& job, Batch batch, const at::Tensor& orthogonalized);

/// Asks for the coming step's directions now, so that it can throw before anything has changed.
void ask_ahead(Job& job, Answers& answers);

}  // namespace rankone::engine
