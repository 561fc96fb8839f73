#pragma once

#include <ATen/core/Tensor.h>
#include <rankone/potential.h>

#include <cstdint>
#include <string_view>

namespace rankone {

/// The families of random orthogonal matrices.
enum class Basis : uint8_t {
  Hadamard,  ///< Random signs and Walsh-Hadamard transforms. Exactly orthogonal, never stored.
  Gaussian,  ///< Five Newton-Schulz steps on a Gaussian matrix. Roughly orthogonal.
  Haar,      ///< Uniform over the orthogonal group.
};

/// The largest side of a basis that is ever stored as a matrix.
inline constexpr int64_t kMaxDenseBasisSize = 16384;

/// Takes "hadamard", "gaussian" or "haar", and throws c10::ValueError for any other name.
Basis basis_from_name(std::string_view name);
/// The inverse of `basis_from_name`.
std::string_view basis_name(Basis basis);

/// The (size, size) matrix A that `seed` and `draw` pick. Its columns are the basis vectors, and
/// `options` gives its dtype and device. `size` is at most kMaxDenseBasisSize.
///
///     at::Tensor a = rankone::draw_basis(rankone::Basis::Haar, 64, 0, {.step = 1}, at::kFloat);
at::Tensor draw_basis(Basis basis, int64_t size, int64_t seed, Draw draw,
                      const at::TensorOptions& options);

}  // namespace rankone
