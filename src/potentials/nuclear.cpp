#include <ATen/ops/linalg_svd.h>
#include <rankone/potentials.h>

#include <limits>

#include "linalg/newton_schulz.h"
#include "linalg/normalize.h"
#include "linalg/plain_math.h"
#include "potentials/matrix.h"

namespace rankone::potentials {

Nuclear::Nuclear(NewtonSchulzOptions newton_schulz) : newton_schulz_(std::move(newton_schulz)) {
  linalg::check_options(newton_schulz_);
}

at::Tensor Nuclear::subgradient(const at::Tensor& m, Draw /*draw*/) const {
  check_matrix(m, "subgradient");
  const linalg::PlainMathGuard guard;
  const auto [u, s, vh] = at::linalg_svd(linalg::normalize_matrices(m, 0), false);
  // Singular vectors of values that are only rounding error are arbitrary, so leave them out.
  const double unit = m.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                     : std::numeric_limits<float>::epsilon();
  const double noise = unit * static_cast<double>(std::max(m.size(0), m.size(1)));
  return u.mul(s.gt(s[0].mul(noise))).mm(vh);
}

at::Tensor Nuclear::directions(const at::Tensor& batch, const Draws& /*draws*/) const {
  return orthogonalize(batch, newton_schulz_);
}

}  // namespace rankone::potentials
