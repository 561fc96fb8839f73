#pragma once

#include <rankone/potentials.h>

#include <cstdint>
#include <functional>
#include <span>
#include <tuple>
#include <vector>

#include "engine/step.h"

// Reads weights as matrices, and sorts the matrices into batches.
namespace rankone::engine {

inline constexpr int64_t kScratchCapBytes = int64_t{256} << 20;

/// A weight as `count` stored matrices of `rows` by `columns`.
struct Stacking {
  int64_t count;
  int64_t rows;
  int64_t columns;
};

Stacking stacking_of(at::IntArrayRef sizes, Layout layout);

/// The weight's sizes, or if it is a shard, the whole tensor's.
at::IntArrayRef whole_sizes(const Weight& slot);

/// Whether the rule treats each element alike, whatever matrix it belongs to.
bool is_elementwise(const Rule& rule);

/// What the norms of a matrix on several ranks come to: each a kernels::Scaling as a float64 tensor
/// of two elements, or undefined if the rule has no use for it.
struct WholeScalings {
  at::Tensor grad;
  at::Tensor look_ahead;
};

/// A matrix within a slot's contiguous tensors, as stored: element (i, j) is at
/// offset + i * pitch + j.
struct Piece {
  const Weight* slot;
  int64_t offset;
  int64_t rows;
  int64_t columns;
  int64_t pitch;
  int64_t block;  ///< Its number among the slot's matrices.
  double shape_factor;
  /// In a shard, the element's place in the whole tensor is place_shift + i * place_skip further.
  int64_t place_shift = 0;
  int64_t place_skip = 0;
  const WholeScalings* scalings =
      nullptr;  ///< Set in all of a job's pieces, if they are fragments.

  /// Equal within a batch.
  auto shape() const { return std::tuple(rows, columns, shape_factor); }
  int64_t elements() const { return rows * columns; }
  bool is_dense() const { return (pitch == columns && place_skip == 0) || rows == 1; }
  /// The same elements as one row, if they have no gaps.
  Piece flattened() const;
  /// `count` of its outputs, which are columns if it is stored transposed.
  Piece outputs(int64_t first, int64_t count, bool transposed) const;
  at::Tensor view(const at::Tensor& whole) const;
};

/// Appends the slot's matrices that follow `group.rules[rule]`.
void append_pieces(const Weight& slot, const Group& group, size_t rule, std::vector<Piece>& pieces);
/// The same for a tensor that is read as `stacking`.
void append_pieces(const Weight& slot, const Group& group, size_t rule, const Stacking& stacking,
                   std::vector<Piece>& pieces);

/// The pieces, cut into the potential's blocks of outputs.
std::vector<Piece> row_blocks(std::span<const Piece> pieces, const potentials::SplitNuclear& split,
                              bool transposed);

/// One of the scalings of each fragment, shaped (count, 2).
at::Tensor scalings_of(std::span<const Piece> pieces, at::Tensor WholeScalings::* which);

/// Sorts pieces by shape, and cuts them into batches of one shape. A batch has at most
/// `most_elements`, or else is a single piece.
std::vector<std::span<const Piece>> batches_of(std::span<Piece> pieces, int64_t most_elements);

/// The step being taken, and the place of each piece.
Draws draws_of(std::span<const Piece> pieces);

/// The same scalars, for pieces on `device`.
LossScale loss_scale_on(const LossScale& given, at::Device device);

/// Pieces that share a rule, a device and dtypes, with what their step needs.
struct Job {
  const Group& group;
  const Rule& rule;
  std::vector<Piece> pieces;
  at::Tensor device_lr;  ///< These are on the pieces' device, or undefined.
  LossScale loss_scale;
  /// If set, a matrix rule hands it each batch's directions, and leaves the weights alone.
  std::function<void(std::span<const Piece>, const at::Tensor&)> take_directions;

  const Weight& first_slot() const { return *pieces.front().slot; }
  /// How many elements a batch may have if `copies` of it are alive at once.
  int64_t most_elements(int64_t copies) const;
};

}  // namespace rankone::engine
