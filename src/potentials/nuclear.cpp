#include <ATen/ops/linalg_svd.h>
#include <ATen/ops/linalg_svdvals.h>
#include <rankone/potentials.h>

#include <limits>

#include "linalg/newton_schulz.h"
#include "linalg/normalize.h"
#include "potentials/matrix.h"

namespace rankone::potentials {
namespace {

/// An SVD throws on a NaN or an infinity, and not every device's guards against overflow. So it
/// gets a finite matrix of norm 1, and the norm brings the scale, or the NaN, back.
at::Tensor svd_input(const at::Tensor& m) {
  return linalg::for_decomposition(linalg::normalize_matrices(m.nan_to_num(0, 0, 0), 0));
}

at::Tensor rescaled(const at::Tensor& values, const at::Tensor& m) {
  return values.to(m.device()).mul(linalg::norms(m, {0, 1}).squeeze());
}

}  // namespace

Nuclear::Nuclear(NewtonSchulzOptions newton_schulz) : newton_schulz_(std::move(newton_schulz)) {
  linalg::check_options(newton_schulz_);
}

at::Tensor Nuclear::value(const at::Tensor& m, Draw /*draw*/) const {
  const MatrixCall call(*this, m, "value");
  return rescaled(at::linalg_svdvals(svd_input(m)).sum(), m);
}

at::Tensor Nuclear::subgradient(const at::Tensor& m, Draw /*draw*/) const {
  const MatrixCall call(*this, m, "subgradient");
  const auto [u, s, vh] = at::linalg_svd(svd_input(m), false);
  // Singular vectors of values that are only rounding error are arbitrary, so leave them out.
  const double unit = m.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                     : std::numeric_limits<float>::epsilon();
  const double noise = unit * static_cast<double>(std::max(m.size(0), m.size(1)));
  const at::Tensor polar = u.mul(s.gt(s[0].mul(noise))).mm(vh).to(m.device());
  return polar.masked_fill_(m.isfinite().all().logical_not(),
                            std::numeric_limits<double>::quiet_NaN());
}

at::Tensor Nuclear::dual_norm(const at::Tensor& y, Draw /*draw*/) const {
  const MatrixCall call(*this, y, "dual_norm");
  return rescaled(at::linalg_svdvals(svd_input(y)).max(), y);
}

Decomposition Nuclear::decompose(const at::Tensor& m, Draw /*draw*/) const {
  const MatrixCall call(*this, m, "decompose");
  const auto [u, s, vh] = at::linalg_svd(svd_input(m), false);
  return {rescaled(s, m), u.to(m.device()), vh.mT().to(m.device())};
}

at::Tensor Nuclear::directions(const at::Tensor& batch, const Draws& /*draws*/) const {
  return orthogonalize(batch, newton_schulz_);
}

}  // namespace rankone::potentials
