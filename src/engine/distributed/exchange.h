#pragma once

#include <c10/util/FunctionRef.h>

#include "engine/distributed/buckets.h"
#include "engine/distributed/first_error.h"

namespace rankone::engine::distributed {

/// Steps one or more buckets: one all-to-all takes a bucket's look-aheads to their owners, and
/// one a round brings the directions back, while the next bucket is being worked on. `other_work`
/// runs once, while the first is on its way. A potential that fails gives directions of zero.
void exchange(const std::vector<Bucket>& buckets, c10::function_ref<void()> other_work,
              FirstError& failure);

}  // namespace rankone::engine::distributed
