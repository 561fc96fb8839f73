#include "linalg/walsh_hadamard.h"

#include <ATen/ops/arange.h>

#include <bit>
#include <cmath>

#include "kernels/inline.h"

namespace rankone::linalg {
namespace {

constexpr int kLargestFactorLog = 6;

/// Entry (i, j) is negative where i and j share an odd number of bits.
at::Tensor small_hadamard(int64_t size, const at::TensorOptions& options) {
  const at::Tensor index = at::arange(size, options.dtype(at::kInt));
  const at::Tensor shared = index.unsqueeze(1).bitwise_and(index);
  for (const int shift : {4, 2, 1}) shared.bitwise_xor_(shared.bitwise_right_shift(shift));
  const double entry = 1 / std::sqrt(static_cast<double>(size));
  return shared.bitwise_and_(1).to(options).mul_(-2 * entry).add_(entry);
}

}  // namespace

// H is a Kronecker product of small ones, so each is a matrix product along one digit of the row.
at::Tensor walsh_hadamard(at::Tensor x) {
  const std::vector<int64_t> sizes = x.sizes().vec();
  int64_t remaining = std::countr_zero(static_cast<uint64_t>(sizes[1]));
  for (int64_t inner = sizes[2]; remaining > 0;) {
    const int64_t log =
        kernels::ceil_div(remaining, kernels::ceil_div(remaining, kLargestFactorLog));
    const int64_t size = int64_t{1} << log;
    const at::Tensor factor = small_hadamard(size, x.options());
    x = x.reshape({-1, size, inner});
    x = factor.expand({x.size(0), size, size}).bmm(x);
    inner *= size;
    remaining -= log;
  }
  return x.reshape(sizes);
}

}  // namespace rankone::linalg
