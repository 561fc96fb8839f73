#include <ATen/ops/where.h>
#include <rankone/potentials.h>

namespace rankone::potentials {

at::Tensor L1::subgradient(const at::Tensor& m, Draw draw) const { return direction(m, draw); }

at::Tensor L1::directions(const at::Tensor& batch, const Draws& /*draws*/) const {
  // sign() would turn a NaN into 0 and hide it.
  return at::where(batch.isnan(), batch, batch.sign());
}

}  // namespace rankone::potentials
