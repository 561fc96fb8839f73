#pragma once

#include <optional>
#include <vector>

#include "engine/distributed/sharding.h"
#include "engine/pieces.h"

// Finds which ranks hold what of each matrix. All ranks find the same, without a word exchanged.
namespace rankone::engine::distributed {

/// The rectangle of a stored matrix that one rank holds.
struct Fragment {
  int rank;
  int copy;  ///< How many lower ranks hold the same one.
  Range rows;
  Range columns;

  int64_t elements() const { return rows.count * columns.count; }
};

/// What a rule takes one norm or one direction of: a weight, an expert, a part or a block.
struct Matrix {
  Piece whole;                      ///< Within the whole tensor, which no rank need hold.
  std::vector<Fragment> fragments;  ///< None is empty.
  std::optional<Piece> local;       ///< This rank's fragment, within its shard.
  bool needs_clip_norm = false;     ///< A norm over several ranks, of the gradient.
  bool needs_step_norm = false;     ///< The same, of the look-ahead.
  bool needs_owner = false;         ///< One rank computes its direction for the others.

  const Job* job = nullptr;  ///< With no pieces.
  int owner = 0;
  WholeScalings scalings;

  const Weight& slot() const { return *whole.slot; }
  Collectives& ranks() const { return *slot().sharding->ranks; }
  bool is_cut() const { return fragments.front().elements() < whole.elements(); }
  bool communicates() const { return needs_clip_norm || needs_step_norm || needs_owner; }
  const Fragment* fragment_of(int rank) const;
};

/// Whether a direction costs more than sending it: true of all but a sign, a scaling and Adam.
bool is_matrix_rule(const Rule& rule);

/// The rule that each of matrices_of's results follows: SNSU's blocks follow Muon.
Rule rule_of_matrices(const Rule& rule);

/// The slot's matrices that follow `group.rules[rule]`, with no job yet. Throws, naming the
/// parameter, if some rank's shard is not a rectangle of them.
std::vector<Matrix> matrices_of(const Weight& slot, const Group& group, size_t rule);

/// Roughly how many floating-point operations the matrix's direction takes.
double flops_of(const Matrix& matrix);

}  // namespace rankone::engine::distributed
