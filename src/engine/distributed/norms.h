#pragma once

#include "engine/distributed/batching.h"

namespace rankone::engine::distributed {

/// Fills in the scalings of the matrices that need a norm over several ranks. It takes one
/// collective for all of a process group's gradients, and one for all of its look-aheads.
void share_norms(const Matrices& matrices);

}  // namespace rankone::engine::distributed
