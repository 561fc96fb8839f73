#pragma once

#include <ATen/core/Tensor.h>
#include <rankone/basis.h>

#include <vector>

// Batches of random bases. `keys` holds one key for each matrix, shaped (count, 1, 1).
namespace rankone::bases {

std::vector<int64_t> streams(int64_t seed, const Draws& draws);
at::Tensor keys(int64_t seed, const Draws& draws);

/// A^T x and A x under the Hadamard basis, in place on a (count, size, columns) tensor.
void hadamard_forward_(const at::Tensor& x, const at::Tensor& keys);
void hadamard_back_(const at::Tensor& x, const at::Tensor& keys);

/// (count, size, size) tensors of standard normal entries, and the bases made from them.
at::Tensor standard_normal(int64_t size, const at::Tensor& keys, at::ScalarType dtype);
at::Tensor gaussian(int64_t size, const at::Tensor& keys, at::ScalarType dtype, bool fused);
at::Tensor haar(int64_t size, const at::Tensor& keys, at::ScalarType dtype);

/// Any basis as (count, size, size) matrices.
at::Tensor dense(Basis basis, int64_t size, const at::Tensor& keys, at::ScalarType dtype,
                 bool fused);
void check_dense_size(Basis basis, int64_t size);

}  // namespace rankone::bases
