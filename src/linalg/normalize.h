#pragma once

#include <ATen/core/Tensor.h>

// Division by 2-norms in plain ATen, for any finite input.
namespace rankone::linalg {

/// Of a float32 or float64 tensor's dtype.
double smallest_normal(const at::Tensor& m);

/// Each matrix of `m` divided by max(its Frobenius norm, floor). Zero stays zero.
at::Tensor normalize_matrices(const at::Tensor& m, double floor);

/// Divides each row by (its norm + eps), in place. Zero stays zero.
void normalize_rows_(const at::Tensor& m, double eps);

/// The 2-norms over `dims`, which are kept with size 1.
at::Tensor norms(const at::Tensor& m, at::IntArrayRef dims);

}  // namespace rankone::linalg
