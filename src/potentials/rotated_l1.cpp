#include <rankone/potentials.h>

#include "bases/bases.h"
#include "potentials/matrix.h"

namespace rankone::potentials {
namespace {

/// V is drawn as if for a block that no weight has, which makes it independent of every U. This
/// is part of the checkpoint format.
int64_t block_of_v(int64_t block) { return -1 - block; }

at::Tensor keys_of_v(int64_t seed, Draws draws) {
  for (int64_t& block : draws.block) block = block_of_v(block);
  return bases::keys(seed, draws);
}

/// U and V for each matrix of a batch.
class Frame {
 public:
  Frame(Basis basis, const at::Tensor& batch, const at::Tensor& u_keys, const at::Tensor& v_keys)
      : u_(basis, batch.size(1), u_keys, batch.scalar_type()),
        v_(basis, batch.size(2), v_keys, batch.scalar_type()) {}

  /// U^T m V
  at::Tensor coefficients(const at::Tensor& m) const { return v_.forward(u_.forward(m).mT()).mT(); }
  /// U c V^T, which may overwrite `c`.
  at::Tensor combine(const at::Tensor& c) const { return u_.back(v_.back(c.mT()).mT()); }

 private:
  bases::Rotation u_;
  bases::Rotation v_;
};

at::Tensor coefficients_of(const RotatedL1& potential, const at::Tensor& m, Draw draw) {
  const Draws draws = Draws::single(draw, m.device());
  const at::Tensor batch = m.unsqueeze(0);
  const Frame frame(potential.basis(), batch, bases::keys(potential.seed(), draws),
                    keys_of_v(potential.seed(), draws));
  return frame.coefficients(batch).squeeze(0);
}

}  // namespace

RotatedL1::RotatedL1(Basis basis, int64_t seed) : basis_(basis), seed_(seed) {
  TORCH_CHECK_VALUE(seed >= 0, "seed must be at least 0, but got ", seed);
}

std::string RotatedL1::name() const {
  return c10::str("RotatedL1(basis='", basis_name(basis_), "', seed=", seed_, ")");
}

void RotatedL1::check_size(int64_t rows, int64_t columns) const {
  bases::check_rotation_size(basis_, std::max(rows, columns));
}

std::pair<at::Tensor, at::Tensor> RotatedL1::draw_basis(const at::Tensor& m, Draw draw) const {
  check_matrix(m, "draw_basis");
  bases::check_dense_size(basis_, std::max(m.size(0), m.size(1)));
  const Draw of_v{draw.step, draw.index, block_of_v(draw.block)};
  return {rankone::draw_basis(basis_, m.size(0), seed_, draw, m.options()),
          rankone::draw_basis(basis_, m.size(1), seed_, of_v, m.options())};
}

at::Tensor RotatedL1::value(const at::Tensor& m, Draw draw) const {
  const MatrixCall call(*this, m, "value");
  return L1().value(coefficients_of(*this, m, draw));
}

at::Tensor RotatedL1::subgradient(const at::Tensor& m, Draw draw) const {
  check_matrix(m, "subgradient");
  return direction(m, draw);
}

at::Tensor RotatedL1::dual_norm(const at::Tensor& y, Draw draw) const {
  const MatrixCall call(*this, y, "dual_norm");
  return L1().dual_norm(coefficients_of(*this, y, draw));
}

Decomposition RotatedL1::decompose(const at::Tensor& m, Draw draw) const {
  const MatrixCall call(*this, m, "decompose");
  check_full_system_size(m);
  const auto [u, v] = draw_basis(m, draw);
  return full_system(u.mT().mm(m).mm(v), u, v);
}

at::Tensor RotatedL1::directions(const at::Tensor& batch, const Draws& draws) const {
  const at::Tensor u_keys = bases::keys(seed_, draws);
  const at::Tensor v_keys = keys_of_v(seed_, draws);
  return bases::in_chunks(basis_, batch, [&](const bases::Selection& some) {
    const Frame frame(basis_, batch, some(u_keys), some(v_keys));
    return frame.combine(L1().directions(frame.coefficients(some(batch)), {}));
  });
}

}  // namespace rankone::potentials
