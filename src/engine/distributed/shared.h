#pragma once

#include <vector>

#include "engine/distributed/collectives.h"
#include "engine/plan.h"

// Finds which ranks hold what of each matrix. All ranks find the same, without a word exchanged.
namespace rankone::engine::distributed {

/// A rectangle of a stored matrix that one rank holds. A range of a flattened weight is up to
/// three.
struct Shard {
  int rank;
  int copy;  ///< How many lower ranks hold the same one.
  Range rows;
  Range columns;

  int64_t elements() const { return rows.count * columns.count; }
};

/// A matrix that several ranks hold, in shards or in copies.
struct SharedMatrix {
  Matrix whole;                  ///< Within the whole tensor, which no rank need hold.
  std::vector<Shard> shards;     ///< In the order of their ranks. None is empty.
  std::vector<Matrix> locals;    ///< This rank's shards, within its tensors.
  int copies = 1;                ///< Of each shard.
  bool needs_clip_norm = false;  ///< A norm over several ranks, of the gradient.
  bool needs_step_norm = false;  ///< The same, of the look-ahead.
  bool needs_owner = false;      ///< One rank computes its direction for the others.

  const Job* job = nullptr;
  int owner = 0;
  WholeScalings scalings;

  const Weight& weight() const { return *whole.arrays->weight; }
  Collectives& ranks() const { return *weight().sharding->ranks; }
  bool is_cut() const { return shards.front().elements() < whole.elements(); }
  bool communicates() const { return needs_clip_norm || needs_step_norm || needs_owner; }
  bool is_held() const { return !locals.empty(); }
  /// Which copy that rank holds. It must hold some of the matrix.
  int copy_on(int rank) const;
};

/// Whether a direction costs more than sending it: true of all but a sign, a scaling and Adam.
bool is_matrix_rule(const Rule& rule);

/// False for a weight that steps as it would in one process.
bool is_shared(const Weight& weight, const Group& group);

/// The weight's matrices that follow `group.rules[rule]`, with no job yet. Throws, naming the
/// weight, if some rank does not hold a rectangle of each.
std::vector<SharedMatrix> shared_matrices(const Arrays& arrays, const Group& group, size_t rule);

/// Roughly how many floating-point operations the matrix's direction takes.
double flops_of(const SharedMatrix& matrix);

}  // namespace rankone::engine::distributed
