#include <ATen/ops/block_diag.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <rankone/potentials.h>

#include "potentials/matrix.h"

namespace rankone::potentials {
namespace {

/// One of the nuclear norm's methods on each block.
std::vector<at::Tensor> on_blocks(const SplitNuclear& split, const at::Tensor& m,
                                  at::Tensor (Nuclear::*method)(const at::Tensor&, Draw) const) {
  std::vector<at::Tensor> blocks = m.chunk(split.blocks_for(m.size(0)));
  for (at::Tensor& block : blocks) block = (split.block_potential().*method)(block, {});
  return blocks;
}

}  // namespace

SplitNuclear::SplitNuclear(int64_t blocks, NewtonSchulzOptions newton_schulz)
    : blocks_(blocks), nuclear_(std::move(newton_schulz)) {
  TORCH_CHECK_VALUE(blocks >= 1, "blocks must be at least 1, but got ", blocks);
}

std::string SplitNuclear::name() const { return c10::str("SplitNuclear(blocks=", blocks_, ")"); }

Traits SplitNuclear::traits() const {
  Traits traits = nuclear_.traits();
  traits.blocks = blocks_;
  return traits;
}

at::Tensor SplitNuclear::value(const at::Tensor& m, Draw /*draw*/) const {
  const MatrixCall call(*this, m, "value");
  return at::stack(on_blocks(*this, m, &Nuclear::value)).sum();
}

at::Tensor SplitNuclear::subgradient(const at::Tensor& m, Draw /*draw*/) const {
  const MatrixCall call(*this, m, "subgradient");
  return at::cat(on_blocks(*this, m, &Nuclear::subgradient));
}

at::Tensor SplitNuclear::dual_norm(const at::Tensor& y, Draw /*draw*/) const {
  const MatrixCall call(*this, y, "dual_norm");
  return at::stack(on_blocks(*this, y, &Nuclear::dual_norm)).max();
}

Decomposition SplitNuclear::decompose(const at::Tensor& m, Draw /*draw*/) const {
  const MatrixCall call(*this, m, "decompose");
  std::vector<at::Tensor> coefficients;
  std::vector<at::Tensor> left;
  std::vector<at::Tensor> right;
  for (const at::Tensor& block : m.chunk(blocks_for(m.size(0)))) {
    const Decomposition terms = nuclear_.decompose(block);
    coefficients.push_back(terms.coefficients);
    left.push_back(terms.left);
    right.push_back(terms.right);
  }
  return {at::cat(coefficients), at::block_diag(left), at::cat(right, 1)};
}

at::Tensor SplitNuclear::directions(const at::Tensor& batch, const Draws& /*draws*/) const {
  const at::Tensor blocks = batch.unflatten(1, {blocks_for(batch.size(1)), -1});
  return orthogonalize(blocks, nuclear_.newton_schulz()).flatten(1, 2);
}

}  // namespace rankone::potentials
