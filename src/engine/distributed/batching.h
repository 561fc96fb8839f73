#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "engine/distributed/shared.h"
#include "engine/path.h"

// Puts together the matrices that can share a collective, or a call of the kernels.
namespace rankone::engine::distributed {

using Matrices = std::vector<SharedMatrix*>;

template <class Predicate>
Matrices select(const Matrices& matrices, const Predicate& is_wanted) {
  Matrices selected;
  for (SharedMatrix* matrix : matrices) {
    if (std::invoke(is_wanted, *matrix)) selected.push_back(matrix);
  }
  return selected;
}

/// The matrices of each key, with keys in the order in which they first appear.
template <class Key>
std::vector<Matrices> partition(const Matrices& matrices, const Key& key_of) {
  std::vector<Matrices> parts;
  std::vector<decltype(key_of(*matrices.front()))> keys;
  for (SharedMatrix* matrix : matrices) {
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

/// Equal for matrices that can share a Path.
std::pair<const Job*, bool> job_key(const SharedMatrix& matrix);

/// A shared matrix as a whole, or one of this rank's shards of it.
struct Part {
  const SharedMatrix* of;
  Matrix matrix;
};

std::vector<Part> wholes_of(const Matrices& matrices);
std::vector<Part> locals_of(const Matrices& matrices);

/// Cuts the parts, in order, into batches of one job and shape, and shows `visit` each with its
/// path.
void for_each_batch(std::span<const Part> parts, c10::function_ref<void(Path&, Batch)> visit);

}  // namespace rankone::engine::distributed
