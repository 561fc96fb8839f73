#include <rankone/potentials.h>

#include "bases/bases.h"
#include "linalg/checks.h"
#include "linalg/normalize.h"
#include "potentials/matrix.h"

namespace rankone::potentials {
namespace {

/// The norms of the rows of A^T m, with `m` turned so that it is tall.
at::Tensor row_norms(const RowNorm& potential, const at::Tensor& m, Draw draw, bool fused) {
  const at::Tensor tall = m.size(0) < m.size(1) ? m.mT() : m;
  const bases::Rotation a(potential.basis(), tall.size(0),
                          bases::keys(potential.seed(), Draws::single(draw, m.device())),
                          m.scalar_type(), fused);
  return linalg::norms(a.forward(tall.unsqueeze(0)), -1);
}

}  // namespace

RowNorm::RowNorm(Basis basis, int64_t seed, double eps, bool fused)
    : basis_(basis), seed_(seed), eps_(eps), fused_(fused) {
  TORCH_CHECK_VALUE(seed >= 0, "seed must be at least 0, but got ", seed);
  linalg::check_non_negative("eps", eps);
}

std::string RowNorm::name() const {
  return c10::str("RowNorm(basis='", basis_name(basis_), "', seed=", seed_, ")");
}

Traits RowNorm::traits() const {
  if (basis_ != Basis::Hadamard) return {.never_throws = true, .draws_dense_basis = true};
  return {.form = Traits::Form::HadamardRows, .never_throws = true, .eps = eps_, .seed = seed_};
}

void RowNorm::check_size(int64_t rows, int64_t columns) const {
  bases::check_rotation_size(basis_, std::max(rows, columns));
}

at::Tensor RowNorm::draw_basis(const at::Tensor& m, Draw draw) const {
  check_matrix(m, "draw_basis");
  return rankone::draw_basis(basis_, std::max(m.size(0), m.size(1)), seed_, draw, m.options());
}

at::Tensor RowNorm::value(const at::Tensor& m, Draw draw) const {
  const MatrixCall call(*this, m, "value");
  return row_norms(*this, m, draw, fused_).sum();
}

at::Tensor RowNorm::subgradient(const at::Tensor& m, Draw draw) const {
  check_matrix(m, "subgradient");
  return RowNorm(basis_, seed_, 0, fused_).direction(m, draw);
}

at::Tensor RowNorm::dual_norm(const at::Tensor& y, Draw draw) const {
  const MatrixCall call(*this, y, "dual_norm");
  return row_norms(*this, y, draw, fused_).max();
}

Decomposition RowNorm::decompose(const at::Tensor& m, Draw draw) const {
  const MatrixCall call(*this, m, "decompose");
  if (m.size(0) < m.size(1)) return transposed(decompose(m.mT(), draw));
  const at::Tensor a = draw_basis(m, draw);
  const at::Tensor rows = a.mT().mm(m);
  return {linalg::norms(rows, -1).squeeze(1), a, unit_columns(rows.mT())};
}

at::Tensor RowNorm::directions(const at::Tensor& batch, const Draws& draws) const {
  if (batch.size(1) < batch.size(2)) return directions(batch.mT(), draws).mT();
  const at::Tensor keys = bases::keys(seed_, draws);
  return bases::in_chunks(basis_, batch, [&](const bases::Selection& some) {
    const bases::Rotation a(basis_, batch.size(1), some(keys), batch.scalar_type(), fused_);
    const at::Tensor y = a.forward(some(batch));
    linalg::normalize_rows_(y, eps_);
    return a.back(y);
  });
}

}  // namespace rankone::potentials
