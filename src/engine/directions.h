#pragma once

#include "engine/plan.h"

// Calls into a job's potential. Batches are oriented as stored, and shown to it as (out, in).
namespace rankone::engine {

/// The directions for a batch's look-aheads. Throws if they are not shaped like those.
at::Tensor directions_of(const Job& job, Batch batch, const at::Tensor& look_aheads);

/// Asks for the coming step's directions now, so that it can throw before anything has changed.
void ask_ahead(Job& job, Answers& answers);

}  // namespace rankone::engine
