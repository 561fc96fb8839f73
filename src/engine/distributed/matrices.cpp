#include "engine/distributed/matrices.h"

#include <c10/util/accumulate.h>
#include <rankone/potentials.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace rankone::engine::distributed {
namespace {

template <class Kind>
const Kind* potential_as(const Rule& rule) {
  return dynamic_cast<const Kind*>(rule.potential.get());
}

/// The dimensions before `rows` number the matrices, and those from `columns` on their columns.
struct Reading {
  size_t rows;
  size_t columns;
};

/// A rank's box, read as matrices.
struct Region {
  Range matrices;
  Range rows;
  Range columns;

  auto operator<=>(const Region&) const = default;
};

Reading reading_of(const Weight& slot, const Group& group, const Rule& rule) {
  const at::IntArrayRef sizes = whole_sizes(slot);
  if (group.layout == Layout::Stack && sizes.size() > 2) {
    return {sizes.size() - 2, sizes.size() - 1};
  }
  size_t columns = std::min<size_t>(1, sizes.size());
  if (is_elementwise(rule) && group.split.empty()) {
    // Any reading gives the same step, so take the one in which the shards are rectangles.
    for (const Box& box : slot.sharding->boxes) {
      for (size_t dim = columns + 1; dim < sizes.size(); ++dim) {
        if (box[dim].count != sizes[dim]) columns = dim;
      }
    }
  }
  return {0, columns};
}

/// The box's indices in dimensions [begin, end), flattened into one.
Range flattened(const Weight& slot, const Box& box, size_t begin, size_t end) {
  const at::IntArrayRef sizes = whole_sizes(slot);
  Range range{0, 1};
  for (size_t dim = begin; dim < end; ++dim) {
    TORCH_CHECK_VALUE(range.count <= 1 || box[dim].count == sizes[dim] || box[dim].count == 0,
                      slot.name, " of shape ", sizes, " has the placement Shard(", dim,
                      "), whose shards are not rectangles of its matrices; shard it along ",
                      "dimension ", begin, " instead");
    range = {(range.first * sizes[dim]) + box[dim].first, range.count * box[dim].count};
  }
  return range;
}

std::vector<Region> regions_of(const Weight& slot, Reading reading) {
  const auto region_of = [&](const Box& box) {
    return Region{flattened(slot, box, 0, reading.rows),
                  flattened(slot, box, reading.rows, reading.columns),
                  flattened(slot, box, reading.columns, box.size())};
  };
  std::vector<Region> regions;
  for (const Box& box : slot.sharding->boxes) regions.push_back(region_of(box));
  if (slot.sharding->is_replicated()) {
    Box all;
    for (const int64_t size : slot.param.sizes()) all.push_back({0, size});
    regions.assign(slot.sharding->ranks->size(), region_of(all));
  }
  return regions;
}

std::vector<int> copy_numbers(const std::vector<Region>& regions) {
  std::map<Region, int> seen;
  std::vector<int> numbers;
  numbers.reserve(regions.size());
  for (const Region& region : regions) numbers.push_back(seen[region]++);
  return numbers;
}

std::vector<Piece> whole_pieces(const Weight& slot, const Group& group, size_t rule,
                                const Stacking& stacking) {
  std::vector<Piece> pieces;
  append_pieces(slot, group, rule, stacking, pieces);
  const auto* split = potential_as<potentials::SplitNuclear>(group.rules[rule]);
  return split == nullptr ? pieces : row_blocks(pieces, *split, group.transposed);
}

/// What `held` has of `wanted`, counted from the start of `wanted`.
Range overlap(Range wanted, Range held) {
  const int64_t first = std::max(wanted.first, held.first);
  const int64_t end = std::min(wanted.first + wanted.count, held.first + held.count);
  return {first - wanted.first, std::max<int64_t>(0, end - first)};
}

/// The piece of a shard that starts at (matrix, row, column) of the whole tensor.
Piece local_piece(const Piece& whole, const Fragment& fragment, const Region& shard, int64_t matrix,
                  int64_t row, int64_t column) {
  Piece piece = whole;
  piece.rows = fragment.rows.count;
  piece.columns = fragment.columns.count;
  piece.pitch = shard.columns.count;
  const int64_t shard_row =
      ((matrix - shard.matrices.first) * shard.rows.count) + row - shard.rows.first;
  piece.offset = (shard_row * piece.pitch) + column - shard.columns.first;
  const int64_t place = whole.offset + (fragment.rows.first * whole.pitch) + fragment.columns.first;
  piece.place_shift = place - piece.offset;
  piece.place_skip = whole.pitch - piece.pitch;
  return piece;
}

double newton_schulz_flops(double short_side, double long_side, double steps) {
  const double plain = (15 * long_side) + (5 * short_side);
  const double gram = (6 * long_side) + (14 * short_side);
  return std::min(plain, gram) * short_side * short_side * steps / 5;
}

}  // namespace

const Fragment* Matrix::fragment_of(int rank) const {
  const auto found = std::ranges::lower_bound(fragments, rank, {}, &Fragment::rank);
  return found != fragments.end() && found->rank == rank ? &*found : nullptr;
}

bool is_matrix_rule(const Rule& rule) {
  return !is_elementwise(rule) && potential_as<potentials::Frobenius>(rule) == nullptr;
}

Rule rule_of_matrices(const Rule& rule) {
  Rule result = rule;
  if (const auto* split = potential_as<potentials::SplitNuclear>(rule)) {
    result.potential = {rule.potential, &split->block_potential()};
  }
  return result;
}

std::vector<Matrix> matrices_of(const Weight& slot, const Group& group, size_t rule) {
  const Rule& settings = group.rules[rule];
  const at::IntArrayRef sizes = whole_sizes(slot);
  const Reading reading = reading_of(slot, group, settings);
  const Stacking stacking{
      c10::multiply_integers(sizes.slice(0, reading.rows)),
      c10::multiply_integers(sizes.slice(reading.rows, reading.columns - reading.rows)),
      c10::multiply_integers(sizes.slice(reading.columns))};
  const std::vector<Region> regions = regions_of(slot, reading);
  const std::vector<int> copies = copy_numbers(regions);
  const int self = slot.sharding->ranks->rank();

  std::vector<Matrix> matrices;
  for (const Piece& whole : whole_pieces(slot, group, rule, stacking)) {
    Matrix& matrix = matrices.emplace_back(Matrix{.whole = whole});
    const int64_t number = whole.offset / (stacking.rows * stacking.columns);
    const int64_t row = whole.offset / stacking.columns % stacking.rows;
    const int64_t column = whole.offset % stacking.columns;
    for (int rank = 0; rank < std::ssize(regions); ++rank) {
      const Region& region = regions[rank];
      const Fragment fragment{rank, copies[rank], overlap({row, whole.rows}, region.rows),
                              overlap({column, whole.columns}, region.columns)};
      if (fragment.elements() == 0 || overlap({number, 1}, region.matrices).count == 0) continue;
      matrix.fragments.push_back(fragment);
      if (rank == self) {
        matrix.local = local_piece(whole, fragment, region, number, row + fragment.rows.first,
                                   column + fragment.columns.first);
      }
    }
    TORCH_CHECK_VALUE(!matrix.fragments.empty(), "split ", at::IntArrayRef(group.split),
                      " does not fit ", slot.name, " of shape ", sizes);
    const bool is_cut = matrix.is_cut();
    matrix.needs_clip_norm = is_cut && group.max_grad_norm.has_value();
    matrix.needs_step_norm = is_cut && potential_as<potentials::Frobenius>(settings) != nullptr;
    // The copies of a shard that holds it whole each compute it, and so need no communication.
    matrix.needs_owner = is_matrix_rule(settings) && (is_cut || slot.sharding->is_replicated());
  }
  return matrices;
}

double flops_of(const Matrix& matrix) {
  const auto n = static_cast<double>(std::min(matrix.whole.rows, matrix.whole.columns));
  const auto m = static_cast<double>(std::max(matrix.whole.rows, matrix.whole.columns));
  const Rule& rule = matrix.job->rule;
  if (const auto* row_norm = potential_as<potentials::RowNorm>(rule)) {
    if (row_norm->basis() == Basis::Hadamard) return 2 * m * n * (1 + std::ceil(std::log2(m)));
    return newton_schulz_flops(m, m, 5) + (4 * m * m * n);
  }
  // A potential that we do not know is taken to cost what Muon does.
  const auto* nuclear = potential_as<potentials::Nuclear>(rule);
  const int64_t steps = nuclear != nullptr ? nuclear->newton_schulz().steps : 5;
  return newton_schulz_flops(n, m, static_cast<double>(std::max<int64_t>(1, steps)));
}

}  // namespace rankone::engine::distributed
