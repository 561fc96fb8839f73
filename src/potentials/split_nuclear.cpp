#include <ATen/ops/cat.h>
#include <rankone/potentials.h>

#include "potentials/matrix.h"

namespace rankone::potentials {

SplitNuclear::SplitNuclear(int64_t blocks, NewtonSchulzOptions newton_schulz)
    : blocks_(blocks), nuclear_(std::move(newton_schulz)) {
  TORCH_CHECK_VALUE(blocks >= 1, "blocks must be at least 1, but got ", blocks);
}

at::Tensor SplitNuclear::subgradient(const at::Tensor& m, Draw draw) const {
  check_matrix(m, "subgradient");
  std::vector<at::Tensor> blocks = m.chunk(blocks_for(m.size(0)));
  for (at::Tensor& block : blocks) block = nuclear_.subgradient(block, draw);
  return at::cat(blocks);
}

at::Tensor SplitNuclear::directions(const at::Tensor& batch, const Draws& /*draws*/) const {
  const at::Tensor blocks = batch.unflatten(1, {blocks_for(batch.size(1)), -1});
  return orthogonalize(blocks, nuclear_.newton_schulz()).flatten(1, 2);
}

}  // namespace rankone::potentials
