#pragma once

#include "engine/matrices.h"

namespace rankone::engine {

/// kernels/rounding.h in ATen, bit for bit: rounds the matrices' new float32 values, stacked in
/// `values`, at random to ones that their weights' dtype holds.
void round_randomly_(const at::Tensor& values, Batch batch, const at::Tensor& steps, int64_t seed);

}  // namespace rankone::engine
