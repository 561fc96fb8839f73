#pragma once

#include "engine/pieces.h"

namespace rankone::engine {

/// kernels/rounding.h in ATen, bit for bit: rounds the pieces' new float32 values, stacked in
/// `values`, at random to ones that their weights' dtype holds.
void round_randomly_(const at::Tensor& values, std::span<const Piece> pieces,
                     const at::Tensor& steps, int64_t seed);

}  // namespace rankone::engine
