#include "engine/distributed/shared.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "linalg/rational.h"

namespace rankone::engine::distributed {
namespace {

/// The dimensions before `rows` number the matrices, and those from `columns` on their columns.
struct Reading {
  size_t rows;
  size_t columns;
};

/// A rank's box, read as matrices.
struct Region {
  int rank;
  int copy;
  Range matrices;
  Range rows;
  Range columns;
};

Reading reading_of(const Weight& weight, const Group& group, const Rule& rule) {
  const at::IntArrayRef sizes = weight.whole_sizes();
  if (group.layout == Layout::Stack && sizes.size() > 2) {
    return {sizes.size() - 2, sizes.size() - 1};
  }
  size_t columns = std::min<size_t>(1, sizes.size());
  if (rule.is_entrywise() && group.split.empty() && !weight.sharding->is_flat) {
    // Any reading gives the same step, so take the one in which the shards are rectangles.
    for (const Box& box : weight.sharding->boxes) {
      for (size_t dim = columns + 1; dim < sizes.size(); ++dim) {
        if (box[dim].count != sizes[dim]) columns = dim;
      }
    }
  }
  return {0, columns};
}

/// The box's indices in dimensions [begin, end), flattened into one.
Range flattened(const Weight& weight, const Box& box, size_t begin, size_t end) {
  const at::IntArrayRef sizes = weight.whole_sizes();
  Range range{0, 1};
  for (size_t dim = begin; dim < end; ++dim) {
    TORCH_CHECK_VALUE(range.count <= 1 || box[dim].count == sizes[dim] || box[dim].count == 0,
                      weight.name, " of shape ", sizes, " has the placement Shard(", dim,
                      "), whose shards are not rectangles of its matrices; shard it along ",
                      "dimension ", begin, " instead");
    range = {(range.first * sizes[dim]) + box[dim].first, range.count * box[dim].count};
  }
  return range;
}

/// A range of a flattened weight is the end of a row, whole rows, and the start of a row. They are
/// numbered through all of its matrices, as if those were one.
void append_rectangles(Region region, Range range, int64_t columns, std::vector<Region>& regions) {
  for (int64_t first = range.first, end = first + range.count; first < end;) {
    const int64_t column = first % columns;
    const int64_t width = std::min(columns - column, end - first);
    region.rows = {first / columns, width == columns ? (end - first) / columns : 1};
    region.columns = {column, width};
    regions.push_back(region);
    first += region.rows.count * width;
  }
}

std::vector<Region> regions_of(const Weight& weight, Reading reading, int64_t columns) {
  const Sharding& sharding = *weight.sharding;
  Box all;
  for (const int64_t size : weight.whole_sizes()) all.push_back({0, size});
  std::map<Box, int> seen;
  std::vector<Region> regions;
  for (int rank = 0; rank < sharding.ranks->size(); ++rank) {
    const Box& box = sharding.is_replicated() ? all : sharding.boxes[rank];
    const int copy = seen[box]++;
    if (sharding.is_flat) {
      append_rectangles({rank, copy, {0, 1}}, box.front(), columns, regions);
      continue;
    }
    regions.push_back({rank, copy, flattened(weight, box, 0, reading.rows),
                       flattened(weight, box, reading.rows, reading.columns),
                       flattened(weight, box, reading.columns, box.size())});
  }
  return regions;
}

/// What `held` has of `wanted`, counted from the start of `wanted`.
Range overlap(Range wanted, Range held) {
  const int64_t first = std::max(wanted.first, held.first);
  const int64_t end = std::min(wanted.first + wanted.count, held.first + held.count);
  return {first - wanted.first, std::max<int64_t>(0, end - first)};
}

/// This rank's shard of a matrix, which starts at (matrix, row, column) of the whole tensor.
Matrix local_matrix(const Matrix& whole, const Shard& shard, const Region& held, int64_t matrix,
                    int64_t row, int64_t column) {
  Matrix local = whole;
  local.rows = shard.rows.count;
  local.columns = shard.columns.count;
  const int64_t place = whole.offset + (shard.rows.first * whole.pitch) + shard.columns.first;
  if (const Sharding& sharding = *whole.arrays->weight->sharding; sharding.is_flat) {
    local.offset = place - sharding.boxes[shard.rank].front().first;
  } else {
    local.pitch = held.columns.count;
    const int64_t held_row =
        ((matrix - held.matrices.first) * held.rows.count) + row - held.rows.first;
    local.offset = (held_row * local.pitch) + column - held.columns.first;
  }
  local.place_shift = place - local.offset;
  local.place_skip = whole.pitch - local.pitch;
  return local;
}

double newton_schulz_flops(double short_side, double long_side, double steps) {
  const double plain = (15 * long_side) + (5 * short_side);
  const double gram = (6 * long_side) + (14 * short_side);
  return std::min(plain, gram) * short_side * short_side * steps / 5;
}

}  // namespace

int SharedMatrix::copy_on(int rank) const {
  return std::ranges::lower_bound(shards, rank, {}, &Shard::rank)->copy;
}

bool is_matrix_rule(const Rule& rule) {
  return !rule.is_entrywise() && rule.potential->traits().form != Traits::Form::Scaled;
}

bool is_shared(const Weight& weight, const Group& group) {
  return weight.is_shard() || (weight.sharding && std::ranges::any_of(group.rules, is_matrix_rule));
}

std::vector<SharedMatrix> shared_matrices(const Arrays& arrays, const Group& group, size_t rule) {
  const Weight& weight = *arrays.weight;
  const Rule& settings = group.rules[rule];
  const Traits traits = settings.is_adam() ? Traits() : settings.potential->traits();
  const at::IntArrayRef sizes = weight.whole_sizes();
  const Reading reading = reading_of(weight, group, settings);
  const Stacking stacking{
      c10::multiply_integers(sizes.slice(0, reading.rows)),
      c10::multiply_integers(sizes.slice(reading.rows, reading.columns - reading.rows)),
      c10::multiply_integers(sizes.slice(reading.columns))};
  const std::vector<Region> regions = regions_of(weight, reading, stacking.columns);
  const int64_t rows = stacking.rows * (weight.sharding->is_flat ? stacking.count : 1);
  const int self = weight.sharding->ranks->rank();

  std::vector<SharedMatrix> matrices;
  for (const Matrix& whole : matrices_of(&arrays, group, rule, stacking, traits.blocks)) {
    SharedMatrix& matrix = matrices.emplace_back(SharedMatrix{.whole = whole});
    const int64_t number = whole.offset / (rows * stacking.columns);
    const int64_t row = whole.offset / stacking.columns % rows;
    const int64_t column = whole.offset % stacking.columns;
    for (const Region& region : regions) {
      const Shard shard{region.rank, region.copy, overlap({row, whole.rows}, region.rows),
                        overlap({column, whole.columns}, region.columns)};
      if (shard.elements() == 0 || overlap({number, 1}, region.matrices).count == 0) continue;
      matrix.shards.push_back(shard);
      matrix.copies = std::max(matrix.copies, shard.copy + 1);
      if (shard.rank == self) {
        matrix.locals.push_back(local_matrix(whole, shard, region, number, row + shard.rows.first,
                                             column + shard.columns.first));
      }
    }
    TORCH_CHECK_VALUE(!matrix.shards.empty(), "split ", at::IntArrayRef(group.split),
                      " does not fit ", weight.name, " of shape ", sizes);
    const bool is_cut = matrix.is_cut();
    matrix.needs_clip_norm = is_cut && group.max_grad_norm.has_value();
    matrix.needs_step_norm = is_cut && traits.form == Traits::Form::Scaled;
    // The copies of a shard that holds it whole each compute it, and so need no communication.
    matrix.needs_owner = is_matrix_rule(settings) && (is_cut || weight.sharding->is_replicated());
  }
  return matrices;
}

double flops_of(const SharedMatrix& matrix) {
  const auto n = static_cast<double>(std::min(matrix.whole.rows, matrix.whole.columns));
  const auto m = static_cast<double>(std::max(matrix.whole.rows, matrix.whole.columns));
  const Traits& traits = matrix.job->traits;
  if (traits.form == Traits::Form::HadamardRows) return 2 * m * n * (1 + std::ceil(std::log2(m)));
  if (traits.draws_dense_basis) return newton_schulz_flops(m, m, 5) + (4 * m * m * n);
  if (linalg::is_rational(traits.newton_schulz, matrix.job->options.device()))
    return ((3 * m) + n) * n * n;
  // A potential that we do not know is taken to cost what Muon does.
  const int64_t steps = traits.newton_schulz.steps;
  return newton_schulz_flops(n, m, static_cast<double>(std::max<int64_t>(1, steps)));
}

}  // namespace rankone::engine::distributed
