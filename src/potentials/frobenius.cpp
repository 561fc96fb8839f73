#include <ATen/ops/eye.h>
#include <rankone/potentials.h>

#include <algorithm>
#include <cmath>

#include "linalg/checks.h"
#include "linalg/normalize.h"
#include "potentials/matrix.h"

namespace rankone::potentials {
namespace {

void rotate_rows_(const at::Tensor& m, int64_t i, int64_t j, double angle) {
  const at::Tensor first = m[i].clone();
  m[i].mul_(std::cos(angle)).add_(m[j], std::sin(angle));
  m[j].mul_(std::cos(angle)).sub_(first, std::sin(angle));
}

/// An orthogonal Q that gives the rows of Q y one norm, for a float64 `y`, which it overwrites.
/// This is the Schur-Horn construction: each Givens rotation mixes the longest and the shortest
/// of the rows that are left, until the first of the two has the mean squared norm.
at::Tensor balancing_rotation(const at::Tensor& y) {
  const auto dot = [&](int64_t i, int64_t j) { return y[i].dot(y[j]).item<double>(); };
  const at::Tensor q = at::eye(y.size(0), y.options());
  const double mean = y.square().sum().item<double>() / static_cast<double>(y.size(0));
  std::vector<std::pair<double, int64_t>> left;  // (squared norm, row)
  left.reserve(y.size(0));
  for (int64_t i = 0; i < y.size(0); ++i) left.emplace_back(dot(i, i), i);
  while (left.size() > 1) {
    const auto [shortest, longest] = std::ranges::minmax_element(left);
    const auto [high, i] = *longest;
    const auto [low, j] = *shortest;
    if (!(high > low)) break;
    // Turned by t, row i has the squared norm (high + low) / 2 + radius cos(2t - phase).
    const double overlap = dot(i, j);
    const double radius = std::hypot((high - low) / 2, overlap);
    const double phase = std::atan2(overlap, (high - low) / 2);
    const double cosine = std::clamp((mean - ((high + low) / 2)) / radius, -1.0, 1.0);
    const double angle = (phase + std::acos(cosine)) / 2;
    rotate_rows_(y, i, j, angle);
    rotate_rows_(q, i, j, angle);
    shortest->first = dot(j, j);
    left.erase(longest);
  }
  return q;
}

at::Tensor frobenius_norm(const at::Tensor& m) { return linalg::norms(m, {0, 1}).squeeze(); }

}  // namespace

Frobenius::Frobenius(double eps) : eps_(eps) { linalg::check_non_negative("eps", eps); }

at::Tensor Frobenius::value(const at::Tensor& m, Draw /*draw*/) const {
  const MatrixCall call(*this, m, "value");
  return frobenius_norm(m).mul(length(m.size(0), m.size(1)));
}

at::Tensor Frobenius::subgradient(const at::Tensor& m, Draw draw) const {
  check_matrix(m, "subgradient");
  return Frobenius(0).direction(m, draw);
}

at::Tensor Frobenius::dual_norm(const at::Tensor& y, Draw /*draw*/) const {
  const MatrixCall call(*this, y, "dual_norm");
  return frobenius_norm(y).div(length(y.size(0), y.size(1)));
}

Decomposition Frobenius::decompose(const at::Tensor& m, Draw draw) const {
  const MatrixCall call(*this, m, "decompose");
  if (m.size(0) < m.size(1)) return transposed(decompose(m.mT(), draw));
  const at::Tensor columns =
      linalg::normalize_matrices(m.mT().cpu().to(at::kDouble), 0).contiguous();
  const at::Tensor right = balancing_rotation(columns).mT();
  // Every coefficient is |m| / sqrt(n), which is also the dual norm.
  return {dual_norm(m).repeat({m.size(1)}), unit_columns(columns.mT()).to(m.options()),
          right.to(m.options())};
}

at::Tensor Frobenius::directions(const at::Tensor& batch, const Draws& /*draws*/) const {
  return linalg::normalize_matrices(batch, eps_).mul_(length(batch.size(1), batch.size(2)));
}

}  // namespace rankone::potentials
