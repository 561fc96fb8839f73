#include "engine/distributed/norms.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <bit>
#include <unordered_map>

#include "linalg/normalize.h"
#include "linalg/random.h"

namespace rankone::engine::distributed {
namespace {

using kernels::NormGoal;
using Measured = Path::Measured;

NormGoal goal_of(const SharedMatrix& matrix, Measured what) {
  if (what == Measured::Grad) {
    const double most = matrix.job->group.max_grad_norm.value();
    return {most, most};
  }
  return {Traits::length(matrix.whole.rows, matrix.whole.columns), matrix.job->traits.eps};
}

/// One field of each matrix's goal, as a float64 vector.
at::Tensor goals_on(const Matrices& matrices, Measured what, double NormGoal::* field,
                    at::Device device) {
  std::vector<int64_t> bits;
  for (const SharedMatrix* matrix : matrices) {
    bits.push_back(std::bit_cast<int64_t>(goal_of(*matrix, what).*field));
  }
  return linalg::integers_on(bits, device).view(at::kDouble).flatten();
}

/// The norm of this rank's shard of each matrix. Only the first copy of a shard counts.
at::Tensor local_norms(const Matrices& matrices, Measured what, const at::TensorOptions& options) {
  const int self = matrices.front()->ranks().rank();
  const Matrices counted = select(matrices, [self](const SharedMatrix& matrix) {
    return matrix.local && matrix.shard_of(self)->copy == 0;
  });
  std::unordered_map<const SharedMatrix*, at::Tensor> found;
  const auto batch_key = [](const SharedMatrix& matrix) {
    return std::pair(matrix.job, matrix.local.value().shape());
  };
  for (const Matrices& alike : partition(counted, batch_key)) {
    auto matrix = alike.begin();
    for_each_batch(alike, local_of, [&](Path& path, Batch batch) {
      for (const at::Tensor& norm : path.norms(batch, what).split(1)) found[*matrix++] = norm;
    });
  }
  const at::Tensor zero = at::zeros({1}, options);
  std::vector<at::Tensor> norms;
  for (const SharedMatrix* matrix : matrices)
    norms.push_back(found.emplace(matrix, zero).first->second);
  return at::cat(norms);
}

void share(const Matrices& all, Measured what, at::Tensor WholeScalings::* result) {
  const auto collective_key = [](const SharedMatrix& matrix) {
    return std::pair(&matrix.ranks(), matrix.weight().param.device());
  };
  for (const Matrices& matrices : partition(all, collective_key)) {
    const auto [ranks, device] = collective_key(*matrices.front());
    const c10::DeviceGuard guard(device);
    // Norms are gathered, since a sum of their squares could overflow.
    const at::Tensor mine = local_norms(matrices, what, at::device(device).dtype(at::kDouble));
    const at::Tensor norms = linalg::norms(ranks->all_gather(mine), 0).squeeze(0);
    // The factor may be out of float32's range, so its root is applied twice.
    const at::Tensor roots =
        goals_on(matrices, what, &NormGoal::target, device)
            .sqrt_()
            .div_(at::maximum(norms, goals_on(matrices, what, &NormGoal::floor, device)).sqrt_())
            .masked_fill_(norms.eq(0), 0);
    const std::vector<at::Tensor> pairs = roots.unsqueeze(1).repeat({1, 2}).unbind();
    for (size_t i = 0; i < matrices.size(); ++i) matrices[i]->scalings.*result = pairs[i];
  }
}

}  // namespace

void share_norms(const Matrices& matrices) {
  share(select(matrices, &SharedMatrix::needs_clip_norm), Measured::Grad, &WholeScalings::grad);
  share(select(matrices, &SharedMatrix::needs_step_norm), Measured::LookAhead,
        &WholeScalings::look_ahead);
}

}  // namespace rankone::engine::distributed
