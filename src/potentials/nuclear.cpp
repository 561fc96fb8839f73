#include <ATen/ops/linalg_svd.h>
#include <ATen/ops/linalg_svdvals.h>
#include <rankone/potentials.h>

#include <limits>

#include "linalg/newton_schulz.h"
#include "linalg/normalize.h"
#include "potentials/matrix.h"

namespace rankone::potentials {
namespace {

/// An SVD throws on a NaN or an infinity. It gets zeros there, and its result is then marked.
at::Tensor finite_part(const at::Tensor& m) { return m.nan_to_num(0, 0, 0); }

at::Tensor nan_unless_finite(const at::Tensor& result, const at::Tensor& m) {
  return result.masked_fill(m.isfinite().all().logical_not(),
                            std::numeric_limits<double>::quiet_NaN());
}

at::Tensor singular_values(const at::Tensor& m) {
  return nan_unless_finite(at::linalg_svdvals(finite_part(m)), m);
}

}  // namespace

Nuclear::Nuclear(NewtonSchulzOptions newton_schulz) : newton_schulz_(std::move(newton_schulz)) {
  linalg::check_options(newton_schulz_);
}

at::Tensor Nuclear::value(const at::Tensor& m, Draw /*draw*/) const {
  const MatrixCall call(*this, m, "value");
  return singular_values(m).sum();
}

at::Tensor Nuclear::subgradient(const at::Tensor& m, Draw /*draw*/) const {
  const MatrixCall call(*this, m, "subgradient");
  const auto [u, s, vh] = at::linalg_svd(linalg::normalize_matrices(finite_part(m), 0), false);
  // Singular vectors of values that are only rounding error are arbitrary, so leave them out.
  const double unit = m.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                     : std::numeric_limits<float>::epsilon();
  const double noise = unit * static_cast<double>(std::max(m.size(0), m.size(1)));
  return nan_unless_finite(u.mul(s.gt(s[0].mul(noise))).mm(vh), m);
}

at::Tensor Nuclear::dual_norm(const at::Tensor& y, Draw /*draw*/) const {
  const MatrixCall call(*this, y, "dual_norm");
  return singular_values(y).max();
}

Decomposition Nuclear::decompose(const at::Tensor& m, Draw /*draw*/) const {
  const MatrixCall call(*this, m, "decompose");
  const auto [u, s, vh] = at::linalg_svd(finite_part(m), false);
  return {nan_unless_finite(s, m), u, vh.mT()};
}

at::Tensor Nuclear::directions(const at::Tensor& batch, const Draws& /*draws*/) const {
  return orthogonalize(batch, newton_schulz_);
}

}  // namespace rankone::potentials
