#include <rankone/potentials.h>

#include "linalg/normalize.h"

namespace rankone::potentials {
namespace {

constexpr const char* kRowMeanSquare = "row_mean_square";
constexpr double kLeastMeanSquare = 1e-10;

}  // namespace

NormalizedNuclear::NormalizedNuclear(double beta2, NewtonSchulzOptions newton_schulz)
    : Nuclear(std::move(newton_schulz)), beta2_(beta2) {
  TORCH_CHECK_VALUE(beta2 >= 0 && beta2 < 1, "beta2 must be at least 0 and below 1, but got ",
                    beta2);
}

StateShapes NormalizedNuclear::state_shapes(int64_t rows, int64_t columns) const {
  return {{kRowMeanSquare, {std::max(rows, columns)}}};
}

// Both Frobenius norms follow from the rows' sums, so the matrix is read once.
at::Tensor NormalizedNuclear::rescaling(const at::Tensor& orthogonalized,
                                        const PotentialState& state) const {
  const int64_t along = orthogonalized.size(1) < orthogonalized.size(2) ? 1 : 2;
  const at::Tensor& mean_squares = state.at(kRowMeanSquare);
  const at::Tensor sums =
      linalg::sums_of_squares(orthogonalized, along, mean_squares.scalar_type());
  mean_squares.mul_(beta2_).add_(sums,
                                 (1 - beta2_) / static_cast<double>(orthogonalized.size(along)));
  const at::Tensor inverses = mean_squares.clamp_min(kLeastMeanSquare).reciprocal_();
  const at::Tensor evened = sums.mul(inverses).sum(1, true);
  const at::Tensor restoring =
      sums.sum(1, true).div_(evened.clamp_min_(linalg::smallest_normal(evened)));
  return inverses.mul_(restoring).sqrt_().unsqueeze(along);
}

at::Tensor NormalizedNuclear::advance(const at::Tensor& batch, const Draws& draws,
                                      const PotentialState& state) const {
  const at::Tensor orthogonalized = directions(batch, draws);
  return orthogonalized.mul(rescaling(orthogonalized, state));
}

}  // namespace rankone::potentials
