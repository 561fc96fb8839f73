#pragma once

#include "engine/distributed/batching.h"

namespace rankone::engine::distributed {

/// A potential's state has advanced only where the direction was computed. This gives it to every
/// rank, so that any of them can save it, or own the matrix next.
void share_own_state(const Matrices& matrices);

}  // namespace rankone::engine::distributed
