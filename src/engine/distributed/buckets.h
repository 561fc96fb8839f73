#pragma once

#include "engine/distributed/batching.h"

namespace rankone::engine::distributed {

/// Matrices that travel together.
struct Bucket {
  Matrices matrices;  ///< Ordered by owner.
  at::ScalarType direction_dtype;
  /// A direction goes to this many copies of its matrix in a round, so that the buffers do not grow
  /// with the number of ranks.
  int copies_a_round = 1;
  int rounds = 1;
};

/// Gives each of a process group's matrices an owner among the ranks that hold some of it, so that
/// the ranks' work is even, and sorts them into buckets. All ranks arrive at the same.
std::vector<Bucket> plan_buckets(const Matrices& matrices);

}  // namespace rankone::engine::distributed
