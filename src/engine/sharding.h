#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace rankone::engine::distributed {

class Collectives;

/// Consecutive indices.
struct Range {
  int64_t first = 0;
  int64_t count = 0;

  auto operator<=>(const Range&) const = default;
};

/// One range for each dimension of a tensor.
using Box = std::vector<Range>;

/// How a weight lies on the ranks of a process group. Its gradient and state lie the same way.
struct Sharding {
  std::shared_ptr<Collectives> ranks;
  /// What each rank holds; empty if they all hold the whole. Two boxes are equal or disjoint, and
  /// every shard has the same number of copies.
  std::vector<Box> boxes;
  std::vector<int64_t> sizes;  ///< Of the whole tensor, if there are boxes.
  int rank = 0;                ///< This one's.
  /// Each box is one range of the flattened tensor, and the rank holds it as a vector.
  bool is_flat = false;

  bool is_replicated() const { return boxes.empty(); }
};

}  // namespace rankone::engine::distributed
