#include "linalg/aten_products.h"

#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>

#include "linalg/backend.h"

namespace rankone::linalg {
namespace {

/// alpha a b + beta c, rounded once.
at::Tensor product(const at::Tensor& a, const at::Tensor& b, double alpha, const at::Tensor& c,
                   double beta) {
  // Without matrix units, half-precision products are far slower than float32 ones. Widening
  // gives the result that those units would: exact operands, float32 sums, one rounding.
  if (a.is_cpu() && !kernels::cpu_backend().has_units(kernel_dtype(a.scalar_type()))) {
    const at::Tensor addend = beta == 0 ? c : c.to(at::kFloat);
    return product(a.to(at::kFloat), b.to(at::kFloat), alpha, addend, beta).to(a.scalar_type());
  }
  return beta == 0 && alpha == 1 ? at::bmm(a, b) : at::baddbmm(c, a, b, beta, alpha);
}

}  // namespace

void AtenProducts::gram(at::Tensor& out) const {
  out.reset();
  out = is_tall() ? product(y_.mT(), y_, 1, {}, 0) : product(y_, y_.mT(), 1, {}, 0);
}

void AtenProducts::symmetric(at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                             double alpha, const at::Tensor& c, double beta) {
  out.reset();
  out = product(a, b, alpha, c, beta);
}

void AtenProducts::shifted(at::Tensor& out, const at::Tensor& a, double shift) {
  out.reset();
  out = a.clone();
  out.diagonal(0, 1, 2).add_(shift);
}

void AtenProducts::multiply(const at::Tensor& a, double beta) {
  y_ = is_tall() ? product(y_, a, 1, y_, beta) : product(a, y_, 1, y_, beta);
}

}  // namespace rankone::linalg
