#pragma once

#include "engine/plan.h"
#include "linalg/backend.h"

// Copies of a batch's arrays in the dtype of the arithmetic. Reading them changes nothing.
namespace rankone::engine {

/// A batch's matrices, one after another in one buffer, in each of the forms that operators take.
struct Packed {
  /// Consecutive matrices of one shape.
  struct Stack {
    Batch batch;
    at::Tensor values;  ///< (count, rows, columns)
  };

  Packed(Batch batch, const at::Tensor& memory);
  Packed(const Job& job, Batch batch, linalg::Scratch& memory);

  Batch batch;
  at::Tensor flat;
  std::vector<Stack> stacks;
  std::vector<at::Tensor> matrices;  ///< Shaped as views_of gives them.
};

/// int8 momentum comes out multiplied by its scales.
Packed pack(const Job& job, Batch batch, at::Tensor Arrays::* array, linalg::Scratch& memory);

/// The gradients as a step uses them: unscaled, negated to maximize, and clipped.
Packed pack_gradients(const Job& job, Batch batch, linalg::Scratch& memory, bool clips = true);

/// The same for a batch of one shape, as (count, rows, columns) in new memory.
at::Tensor read_array(const Job& job, Batch batch, at::Tensor Arrays::* array);
at::Tensor read_gradients(const Job& job, Batch batch, bool clips = true);
at::Tensor read_look_aheads(const Job& job, Batch batch);

/// Multiplies by the scalings of matrices that are cut between ranks.
void scale_as_wholes_(const Packed::Stack& stack, at::Tensor WholeScalings::* which);

/// Views of the scales of each matrix's int8 momentum, in the order of its entries.
std::vector<at::Tensor> scale_views_of(Batch batch);

}  // namespace rankone::engine
