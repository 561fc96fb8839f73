#pragma once

#include "engine/packed.h"
#include "kernels/random.h"

namespace rankone::engine {

/// Writes packed values back to arrays of a narrower dtype, each to one of its two neighbours
/// there at random, so that the mean is the value, but for float32's last bit. A value that the
/// dtype holds stays.
class RandomRounding {
 public:
  /// For any batches within `all`, whose matrices are taking `steps`.
  RandomRounding(const Job& job, Batch all, const at::Tensor& steps, kernels::Purpose purpose);

  /// It overwrites `values` and `spare`.
  void store(const Packed& values, at::Tensor Arrays::* array, linalg::Scratch& spare);

 private:
  void draw_lines_from(const Matrix* first, int64_t least);
  at::Tensor noise(Batch alike);
  at::Tensor to_bfloat16(const Packed& values, linalg::Scratch& spare);
  void round_for_float16_(const Packed::Stack& stack);
  void round_for_int8_(const Packed::Stack& stack);

  const Job& job_;
  Batch all_;
  at::Tensor keys_;  ///< int32, shaped (count, 2, 1): for the first row, and the first column.
  Batch drawn_;
  at::Tensor lines_;  ///< Noise for each row and each column of those, shaped (count, 2, longest).
};

}  // namespace rankone::engine
