#include <rankone/potentials.h>

#include <cmath>

#include "linalg/checks.h"
#include "linalg/normalize.h"

namespace rankone::potentials {

Frobenius::Frobenius(double eps) : eps_(eps) { linalg::check_non_negative("eps", eps); }

double Frobenius::length(int64_t rows, int64_t columns) {
  return std::sqrt(static_cast<double>(std::min(rows, columns)));
}

at::Tensor Frobenius::subgradient(const at::Tensor& m, Draw draw) const {
  return Frobenius(0).direction(m, draw);
}

at::Tensor Frobenius::directions(const at::Tensor& batch, const Draws& /*draws*/) const {
  return linalg::normalize_matrices(batch, eps_).mul_(length(batch.size(1), batch.size(2)));
}

}  // namespace rankone::potentials
