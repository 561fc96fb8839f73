#include "kernels/hadamard.h"

#include <ATen/ops/arange.h>

#include "bases/bases.h"
#include "linalg/random.h"
#include "linalg/walsh_hadamard.h"

namespace rankone::bases {
namespace {

/// kernels::hadamard_sign_word as a (count, length, 1) tensor of ones and minus ones.
at::Tensor signs(const at::Tensor& keys, int64_t window, int64_t length, at::ScalarType dtype) {
  const at::Tensor row = at::arange(length, keys.options()).unsqueeze(1);
  const at::Tensor words = linalg::random_bits(keys, row.bitwise_right_shift(5).add_(window << 32));
  return words.bitwise_right_shift(row.bitwise_and(31)).bitwise_and_(1).to(dtype).mul_(-2).add_(1);
}

}  // namespace

void hadamard_forward_(const at::Tensor& x, const at::Tensor& keys) {
  const kernels::HadamardWindows windows = kernels::hadamard_windows(x.size(1));
  for (int window = 0; window < windows.count; ++window) {
    const at::Tensor rows = x.narrow(1, windows.start(window), windows.length);
    rows.copy_(
        linalg::walsh_hadamard(rows.mul(signs(keys, window, windows.length, x.scalar_type()))));
  }
}

void hadamard_back_(const at::Tensor& x, const at::Tensor& keys) {
  const kernels::HadamardWindows windows = kernels::hadamard_windows(x.size(1));
  for (int window = windows.count - 1; window >= 0; --window) {
    const at::Tensor rows = x.narrow(1, windows.start(window), windows.length);
    rows.copy_(
        linalg::walsh_hadamard(rows).mul_(signs(keys, window, windows.length, x.scalar_type())));
  }
}

}  // namespace rankone::bases
