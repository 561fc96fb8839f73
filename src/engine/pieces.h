#pragma once

#include <cstdint>
#include <span>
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

Stacking stacking_of(const at::Tensor& weight, Layout layout);

/// Whether the rule treats each element alike, whatever matrix it belongs to.
bool is_elementwise(const Rule& rule);

/// A matrix within a slot's contiguous tensors, as stored: element (i, j) is at
/// offset + i * pitch + j.
struct Piece {
  const Slot* slot;
  int64_t offset;
  int64_t rows;
  int64_t columns;
  int64_t pitch;
  int64_t block;  ///< Its number among the slot's matrices.
  double shape_factor;

  int64_t elements() const { return rows * columns; }
  bool is_dense() const { return pitch == columns || rows == 1; }
  /// The same elements as one row, if they have no gaps.
  Piece flattened() const;
  /// `count` of its outputs, which are columns if it is stored transposed.
  Piece outputs(int64_t first, int64_t count, bool transposed) const;
  at::Tensor view(const at::Tensor& whole) const;
};

/// Appends the slot's matrices that follow `group.rules[rule]`.
void append_pieces(const Slot& slot, const Group& group, size_t rule, std::vector<Piece>& pieces);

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

  const Slot& first_slot() const { return *pieces.front().slot; }
  /// How many elements a batch may have if `copies` of it are alive at once.
  int64_t most_elements(int64_t copies) const;
};

}  // namespace rankone::engine
