#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "engine/distributed/matrices.h"

// Puts together the matrices that can share a collective, or a call of the kernels.
namespace rankone::engine::distributed {

using Matrices = std::vector<Matrix*>;

template <class Predicate>
Matrices select(const Matrices& matrices, const Predicate& is_wanted) {
  Matrices selected;
  for (Matrix* matrix : matrices) {
    if (std::invoke(is_wanted, *matrix)) selected.push_back(matrix);
  }
  return selected;
}

/// The matrices of each key, with keys in the order in which they first appear.
template <class Key>
std::vector<Matrices> partition(const Matrices& matrices, const Key& key_of) {
  std::vector<Matrices> parts;
  std::vector<decltype(key_of(*matrices.front()))> keys;
  for (Matrix* matrix : matrices) {
    const auto key = key_of(*matrix);
    const size_t position = std::ranges::find(keys, key) - keys.begin();
    if (position == keys.size()) {
      keys.push_back(key);
      parts.emplace_back();
    }
    parts[position].push_back(matrix);
  }
  return parts;
}

/// Equal for matrices whose local pieces can be in one job.
std::pair<const Job*, bool> job_key(const Matrix& matrix);

/// The local pieces of matrices with one job_key.
Job local_job(std::span<Matrix* const> matrices);

/// Cuts the matrices, in order, into jobs of local pieces of one shape.
std::vector<Job> local_batches(const Matrices& matrices);

}  // namespace rankone::engine::distributed
