#include <ATen/ops/empty_like.h>
#include <ATen/ops/eye.h>
#include <rankone/basis.h>

#include <array>

#include "bases/bases.h"
#include "kernels/random.h"
#include "linalg/full_precision.h"
#include "linalg/plain_math.h"
#include "linalg/random.h"

namespace rankone {
namespace {

constexpr std::array<std::string_view, 3> kNames{"hadamard", "gaussian", "haar"};
constexpr int64_t kStoredElementsAtOnce = int64_t{1} << 22;

}  // namespace

Basis basis_from_name(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  TORCH_CHECK_VALUE(found != kNames.end(),
                    "basis must be 'hadamard', 'gaussian' or 'haar', but got '", name, "'");
  return static_cast<Basis>(found - kNames.begin());
}

std::string_view basis_name(Basis basis) { return kNames.at(static_cast<size_t>(basis)); }

at::Tensor draw_basis(Basis basis, int64_t size, int64_t seed, Draw draw,
                      const at::TensorOptions& options) {
  TORCH_CHECK_VALUE(size > 0, "a basis needs a size of at least 1, but got ", size);
  bases::check_dense_size(basis, size);
  const linalg::PlainMathGuard guard;
  const at::ScalarType dtype = options.dtype().toScalarType();
  const at::Tensor keys = bases::keys(seed, Draws::single(draw, options.device()));
  return bases::dense(basis, size, keys, linalg::math_dtype(dtype), true).squeeze(0).to(dtype);
}

namespace bases {

std::vector<int64_t> streams(int64_t seed, const Draws& draws) {
  std::vector<int64_t> result(draws.index.size());
  for (size_t i = 0; i < result.size(); ++i) {
    result[i] = kernels::stream_of(kernels::Purpose::Basis, seed, draws.index[i], draws.block[i]);
  }
  return result;
}

at::Tensor keys(int64_t seed, const Draws& draws) {
  return linalg::keys_of(streams(seed, draws), draws.step);
}

at::Tensor dense(Basis basis, int64_t size, const at::Tensor& keys, at::ScalarType dtype,
                 bool fused) {
  if (basis == Basis::Gaussian) return gaussian(size, keys, dtype, fused);
  if (basis == Basis::Haar) return haar(size, keys, dtype);
  at::Tensor matrices = at::eye(size, keys.options().dtype(dtype)).repeat({keys.size(0), 1, 1});
  hadamard_back_(matrices, keys);
  return matrices;
}

void check_dense_size(Basis basis, int64_t size) {
  TORCH_CHECK_VALUE(size <= kMaxDenseBasisSize, "a stored '", basis_name(basis),
                    "' basis has a side of at most ", kMaxDenseBasisSize, ", but this one needs ",
                    size, "; an optimizer with basis='hadamard' stores none and takes any size");
}

void check_rotation_size(Basis basis, int64_t size) {
  if (basis != Basis::Hadamard) check_dense_size(basis, size);
}

Rotation::Rotation(Basis basis, int64_t size, const at::Tensor& keys, at::ScalarType dtype,
                   bool fused) {
  if (basis == Basis::Hadamard) {
    hadamard_.emplace(size, keys, dtype);
  } else {
    stored_ = dense(basis, size, keys, dtype, fused);
  }
}

at::Tensor Rotation::forward(const at::Tensor& x) const {
  const linalg::FullPrecision precision(x.device());
  if (!hadamard_) return stored_.mT().bmm(x);
  at::Tensor y = x.clone(at::MemoryFormat::Contiguous);
  hadamard_->forward_(y);
  return y;
}

at::Tensor Rotation::back(const at::Tensor& y) const {
  const linalg::FullPrecision precision(y.device());
  if (!hadamard_) return stored_.bmm(y);
  at::Tensor x = y.contiguous();
  hadamard_->back_(x);
  return x;
}

at::Tensor in_chunks(Basis basis, const at::Tensor& batch,
                     const std::function<at::Tensor(const Selection&)>& compute) {
  if (basis == Basis::Hadamard) return compute(std::identity{});
  const int64_t size = std::max(batch.size(1), batch.size(2));
  const int64_t at_once = std::max<int64_t>(1, kStoredElementsAtOnce / (size * size));
  at::Tensor result = at::empty_like(batch);
  for (int64_t first = 0; first < batch.size(0); first += at_once) {
    const auto some = [&](const at::Tensor& all) { return all.slice(0, first, first + at_once); };
    some(result).copy_(compute(some));
  }
  return result;
}

}  // namespace bases
}  // namespace rankone
