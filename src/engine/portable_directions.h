#pragma once

#include "engine/packed.h"

// The portable path's directions, for each form of potential.
namespace rankone::engine {

/// What Newton-Schulz multiplies in.
at::ScalarType products_dtype(const Job& job);

/// Widens, transposes and multiplies a batch of one shape in one pass.
void write_scaled(const Packed& values, const at::Tensor& directions, double gain);

/// Replaces look-aheads by their directions times `gain`. Only HadamardRows needs `basis_keys`.
void to_directions_(const Job& job, const Packed& values, double gain, const at::Tensor& basis_keys,
                    linalg::Scratch& spare);

}  // namespace rankone::engine
