#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_qr.h>
#include <rankone/orthogonalize.h>

#include <numbers>

#include "bases/bases.h"
#include "linalg/plain_math.h"
#include "linalg/random.h"

namespace rankone::bases {

// Box-Muller: counters 2i and 2i + 1 give entry i of the first half and of the second.
at::Tensor standard_normal(int64_t size, const at::Tensor& keys, at::ScalarType dtype) {
  const int64_t pairs = ((size * size) + 1) / 2;
  const auto uniform = [&](int64_t first) {
    // 23 bits, so that float32 and float64 start from the same number, strictly inside (0, 1).
    const at::Tensor bits =
        linalg::random_bits(keys, at::arange(first, 2 * pairs, 2, keys.options()));
    return bits.bitwise_and_((1 << 23) - 1).to(dtype).add_(0.5).mul_(0x1p-23);
  };
  const at::Tensor radius = uniform(0).log_().mul_(-2).sqrt_();
  const at::Tensor angle = uniform(1).mul_(2 * std::numbers::pi);
  return at::cat({angle.cos().mul_(radius), angle.sin().mul_(radius)}, 2)
      .narrow(2, 0, size * size)
      .view({-1, size, size});
}

at::Tensor gaussian(int64_t size, const at::Tensor& keys, at::ScalarType dtype, bool fused) {
  // Never in half precision, so that every device draws the same basis.
  return orthogonalize(standard_normal(size, keys, dtype), {.dtype = dtype, .fused = fused});
}

at::Tensor haar(int64_t size, const at::Tensor& keys, at::ScalarType dtype) {
  const auto [q, r] = at::linalg_qr(linalg::for_decomposition(standard_normal(size, keys, dtype)));
  // Q is uniform only once R's diagonal is made positive.
  return q.mul_(r.diagonal(0, 1, 2).lt(0).to(dtype).mul_(-2).add_(1).unsqueeze(1))
      .to(keys.device());
}

}  // namespace rankone::bases
