#include "kernels/hadamard.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/bitwise_right_shift.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/mul.h>

#include <bit>
#include <cmath>

#include "bases/bases.h"
#include "linalg/full_precision.h"
#include "linalg/random.h"

namespace rankone::bases {
namespace {

constexpr int kLargestFactorLog = 6;

/// `entry` where the lowest bit is clear, and its negative elsewhere.
at::Tensor signed_by_(const at::Tensor& bits, double entry, at::ScalarType dtype) {
  return at::full({1}, entry, bits.options().dtype(dtype)).add(bits.bitwise_and_(1), -2 * entry);
}

/// Sylvester's matrix, unnormalized: entry (i, j) is -1 where i and j share an odd number of bits.
/// Each smaller one is a corner of it.
at::Tensor largest_factor(const at::TensorOptions& integers, at::ScalarType dtype) {
  constexpr int64_t kParities = 0x6996966996696996;  // Bit i is the parity of i.
  const at::Tensor index = at::arange(int64_t{1} << kLargestFactorLog, integers);
  return signed_by_(at::bitwise_right_shift(kParities, index.unsqueeze(1).bitwise_and(index)), 1,
                    dtype);
}

/// kernels::hadamard_sign_word over the root of the length, as (count, windows, length, 1).
at::Tensor scaled_signs(const at::Tensor& keys, const kernels::HadamardWindows& windows,
                        at::ScalarType dtype) {
  const int64_t words = kernels::ceil_div(windows.length, 32);
  const at::Tensor window = at::arange(windows.count, keys.options()).unsqueeze(1);
  const at::Tensor counters = at::arange(words, keys.options()).add(window, int64_t{1} << 32);
  const at::Tensor bits = linalg::random_bits(keys, counters)
                              .unsqueeze(3)
                              .bitwise_right_shift(at::arange(32, keys.options().dtype(at::kInt)));
  return signed_by_(bits, 1 / std::sqrt(static_cast<double>(windows.length)), dtype)
      .flatten(2)
      .slice(2, 0, windows.length)
      .unsqueeze(3);
}

/// The window's length as a product of powers of two that are small and about equal.
std::vector<int64_t> factor_sizes(int64_t length) {
  std::vector<int64_t> sizes;
  for (int64_t left = std::countr_zero(static_cast<uint64_t>(length)); left > 0;) {
    const int64_t log = kernels::ceil_div(left, kernels::ceil_div(left, kLargestFactorLog));
    sizes.push_back(int64_t{1} << log);
    left -= log;
  }
  return sizes;
}

}  // namespace

Hadamard::Hadamard(int64_t size, const at::Tensor& keys, at::ScalarType dtype)
    : factor_(largest_factor(keys.options(), dtype)),
      signs_(scaled_signs(keys, kernels::hadamard_windows(size), dtype)) {}

void Hadamard::transform(const at::Tensor& from, at::Tensor to, int64_t size,
                         int64_t stride) const {
  const std::array<int64_t, 3> digits{-1, size, stride * from.size(2)};
  const at::Tensor rows = from.view(digits);
  to = to.view(digits);
  const linalg::FullPrecision precision(from.device());
  at::bmm_out(to, factor_.slice(0, 0, size).slice(1, 0, size).expand({rows.size(0), -1, -1}), rows);
}

// H is a Kronecker product of small ones, so each is a matrix product along one digit of the row.
// The highest digit's is the one that touches the window, which is not contiguous.
void Hadamard::forward_(const at::Tensor& x) const {
  const kernels::HadamardWindows windows = kernels::hadamard_windows(x.size(1));
  at::Tensor values = at::empty({x.size(0), windows.length, x.size(2)}, x.options());
  at::Tensor spare = at::empty(values.sizes(), x.options());
  for (int window = 0; window < windows.count; ++window) {
    const at::Tensor rows = x.narrow(1, windows.start(window), windows.length);
    at::mul_out(values, rows, signs_.select(1, window));
    int64_t stride = 1;
    for (const int64_t size : factor_sizes(windows.length)) {
      transform(values, stride * size == windows.length ? rows : spare, size, stride);
      std::swap(values, spare);
      stride *= size;
    }
  }
}

void Hadamard::back_(const at::Tensor& x) const {
  const kernels::HadamardWindows windows = kernels::hadamard_windows(x.size(1));
  at::Tensor values = at::empty({x.size(0), windows.length, x.size(2)}, x.options());
  at::Tensor spare = at::empty(values.sizes(), x.options());
  for (int window = windows.count - 1; window >= 0; --window) {
    at::Tensor rows = x.narrow(1, windows.start(window), windows.length);
    int64_t stride = windows.length;
    for (const int64_t size : factor_sizes(windows.length)) {
      transform(stride == windows.length ? rows : values, spare, size, stride / size);
      std::swap(values, spare);
      stride /= size;
    }
    at::mul_out(rows, values, signs_.select(1, window));
  }
}

void hadamard_forward_(const at::Tensor& x, const at::Tensor& keys) {
  Hadamard(x.size(1), keys, x.scalar_type()).forward_(x);
}

void hadamard_back_(const at::Tensor& x, const at::Tensor& keys) {
  Hadamard(x.size(1), keys, x.scalar_type()).back_(x);
}

}  // namespace rankone::bases
