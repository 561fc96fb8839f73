#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace rankone {

/// (a, b, c) of one Newton-Schulz step, Y <- aY + (bR + cR^2)Y with R = YY^T.
using Quintic = std::array<double, 3>;

/// "jordan", "polar_express", or a triple for each step, of which the last repeats.
using NewtonSchulzCoefficients = std::variant<std::string, std::vector<Quintic>>;

/// How the polar factor is approximated. For m = U S V^T, that factor is U V^T.
enum class Polar : uint8_t {
  NewtonSchulz,  ///< By polynomial steps, as in the papers.
  Rational,      ///< By one Cholesky inverse, which a CPU computes about three times as fast.
  Auto,          ///< Rational on a CPU, unless `steps`, `coefficients` or `dtype` was changed.
};

/// The settings of `orthogonalize`, and of the potentials and optimizers that call it.
struct NewtonSchulzOptions {
  /// How many Newton-Schulz steps to take. More of them lift smaller singular values.
  int64_t steps = 5;
  /// "jordan" is from Jordan et al. 2024, and "polar_express" from Amsel et al. 2025.
  NewtonSchulzCoefficients coefficients = "jordan";
  /// The input is divided by max(its Frobenius norm, eps).
  double eps = 1e-15;
  /// The precision of the products. Empty: the fastest safe one. float64 is never narrowed.
  /// int16 is for CPUs alone, and is float32 unless `fused` and on x86 with AVX2.
  std::optional<at::ScalarType> dtype;
  /// False keeps to plain ATen.
  bool fused = true;
  /// Rational refuses other steps or coefficients than the defaults, and half precision.
  Polar polar = Polar::NewtonSchulz;
};

/// Pushes the singular values of each matrix in `m`, shaped (..., rows, columns), towards 1.
/// The result has the shape and dtype of `m`, and carries no gradient. This is Muon's direction.
///
///     at::Tensor y = rankone::orthogonalize(at::randn({64, 256}), {.steps = 8});
at::Tensor orthogonalize(const at::Tensor& m, const NewtonSchulzOptions& options = {});

}  // namespace rankone
