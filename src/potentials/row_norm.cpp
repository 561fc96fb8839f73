#include <ATen/ops/empty_like.h>
#include <rankone/potentials.h>

#include "bases/bases.h"
#include "linalg/checks.h"
#include "linalg/normalize.h"

namespace rankone::potentials {
namespace {

/// Stored bases are drawn a few at a time, so that their memory does not grow with the batch.
constexpr int64_t kBasisElementsAtOnce = int64_t{1} << 22;

}  // namespace

RowNorm::RowNorm(Basis basis, int64_t seed, double eps, bool fused)
    : basis_(basis), seed_(seed), eps_(eps), fused_(fused) {
  linalg::check_non_negative("eps", eps);
}

void RowNorm::check_size(int64_t rows, int64_t columns) const {
  if (basis_ != Basis::Hadamard) bases::check_dense_size(basis_, std::max(rows, columns));
}

at::Tensor RowNorm::subgradient(const at::Tensor& m, Draw draw) const {
  return RowNorm(basis_, seed_, 0, fused_).direction(m, draw);
}

at::Tensor RowNorm::directions(const at::Tensor& batch, const Draws& draws) const {
  if (batch.size(1) < batch.size(2)) return directions(batch.mT(), draws).mT();
  const at::Tensor keys = bases::keys(seed_, draws);
  if (basis_ == Basis::Hadamard) {
    at::Tensor y = batch.clone(at::MemoryFormat::Contiguous);
    bases::hadamard_forward_(y, keys);
    linalg::normalize_rows_(y, eps_);
    bases::hadamard_back_(y, keys);
    return y;
  }
  at::Tensor result = at::empty_like(batch);
  const int64_t size = batch.size(1);
  const int64_t at_once = std::max<int64_t>(1, kBasisElementsAtOnce / (size * size));
  for (int64_t first = 0; first < batch.size(0); first += at_once) {
    const auto some = [&](const at::Tensor& all) { return all.slice(0, first, first + at_once); };
    const at::Tensor a = bases::dense(basis_, size, some(keys), batch.scalar_type(), fused_);
    const at::Tensor y = a.mT().bmm(some(batch));
    linalg::normalize_rows_(y, eps_);
    some(result).copy_(a.bmm(y));
  }
  return result;
}

}  // namespace rankone::potentials
