#pragma once

#include <ATen/core/Tensor.h>

// Division by 2-norms in plain ATen, for any finite input.
namespace rankone::linalg {

/// Of a float32 or float64 tensor's dtype.
double smallest_normal(const at::Tensor& m);

/// out = m * length / max(its Frobenius norm, floor), for each matrix of a float32 or float64
/// tensor. Zero stays zero. `out` is contiguous, and may be `m` or have a narrower dtype.
void scale_matrices(const at::Tensor& out, const at::Tensor& m, double length, double floor);

/// The same to a length of 1, in new memory.
at::Tensor normalize_matrices(const at::Tensor& m, double floor);

/// Divides each row by (its norm + eps), in place. Zero stays zero.
void normalize_rows_(const at::Tensor& m, double eps);

/// The 2-norms over `dims`, which are kept with size 1.
at::Tensor norms(const at::Tensor& m, at::IntArrayRef dims);

/// Over one dimension, in `dtype`, for entries whose squares are in its range.
at::Tensor sums_of_squares(const at::Tensor& m, int64_t dim, at::ScalarType dtype);

}  // namespace rankone::linalg
