#pragma once

#include <c10/util/FunctionRef.h>

#include "engine/distributed/buckets.h"

namespace rankone::engine::distributed {

/// Steps one or more buckets: one all-to-all takes a bucket's look-aheads to their owners, and
/// one brings the directions back, while the next bucket is being worked on. `other_work` runs
/// once, while the first is on its way.
void exchange(const std::vector<Bucket>& buckets, c10::function_ref<void()> other_work);

}  // namespace rankone::engine::distributed
