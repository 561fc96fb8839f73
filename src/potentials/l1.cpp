#include <ATen/ops/eye.h>
#include <ATen/ops/where.h>
#include <rankone/potentials.h>

#include "potentials/matrix.h"

namespace rankone::potentials {

at::Tensor L1::value(const at::Tensor& m, Draw /*draw*/) const {
  const MatrixCall call(*this, m, "value");
  return m.abs().sum();
}

at::Tensor L1::subgradient(const at::Tensor& m, Draw draw) const {
  check_matrix(m, "subgradient");
  return direction(m, draw);
}

at::Tensor L1::dual_norm(const at::Tensor& y, Draw /*draw*/) const {
  const MatrixCall call(*this, y, "dual_norm");
  return y.abs().max();
}

Decomposition L1::decompose(const at::Tensor& m, Draw /*draw*/) const {
  const MatrixCall call(*this, m, "decompose");
  check_full_system_size(m);
  return full_system(m, at::eye(m.size(0), m.options()), at::eye(m.size(1), m.options()));
}

at::Tensor L1::directions(const at::Tensor& batch, const Draws& /*draws*/) const {
  // sign() would turn a NaN into 0 and hide it.
  return at::where(batch.isnan(), batch, batch.sign());
}

}  // namespace rankone::potentials
