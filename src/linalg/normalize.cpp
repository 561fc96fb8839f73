#include "linalg/normalize.h"

#include <ATen/ops/full_like.h>
#include <ATen/ops/maximum.h>

#include <limits>

namespace rankone::linalg {
namespace {

/// What to divide by so that squares stay in range.
at::Tensor largest_magnitudes(const at::Tensor& m, at::IntArrayRef dims) {
  return at::maximum(m.amax(dims, true), m.amin(dims, true).neg_()).clamp_min_(smallest_normal(m));
}

/// sum() adds pairwise, while norm() loses four digits on a large float32 matrix.
at::Tensor plain_norms(const at::Tensor& m, at::IntArrayRef dims) {
  return m.square().sum(dims, true).sqrt_();
}

at::Tensor in_units_of(const at::Tensor& unit, double value) {
  return at::full_like(unit, value).div_(unit).clamp_min_(smallest_normal(unit));
}

}  // namespace

double smallest_normal(const at::Tensor& m) {
  return m.scalar_type() == at::kDouble ? std::numeric_limits<double>::min()
                                        : std::numeric_limits<float>::min();
}

at::Tensor normalize_matrices(const at::Tensor& m, double floor) {
  const at::Tensor largest = largest_magnitudes(m, {-2, -1});
  const at::Tensor scaled = m.div(largest);
  return scaled.div_(at::maximum(plain_norms(scaled, {-2, -1}), in_units_of(largest, floor)));
}

void normalize_rows_(const at::Tensor& m, double eps) {
  const at::Tensor largest = largest_magnitudes(m, -1);
  m.div_(largest);
  m.div_(plain_norms(m, -1).add_(in_units_of(largest, eps)));
}

at::Tensor norms(const at::Tensor& m, at::IntArrayRef dims) {
  const at::Tensor largest = largest_magnitudes(m, dims);
  return plain_norms(m.div(largest), dims).mul_(largest);
}

}  // namespace rankone::linalg
