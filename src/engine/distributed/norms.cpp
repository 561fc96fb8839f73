#include "engine/distributed/norms.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <rankone/potentials.h>

#include <bit>
#include <unordered_map>

#include "engine/paths.h"
#include "linalg/normalize.h"
#include "linalg/random.h"

namespace rankone::engine::distributed {
namespace {

using kernels::NormGoal;
using kernels::Pass;

NormGoal goal_of(const Matrix& matrix, Pass pass) {
  if (pass == Pass::MeasureGrad) {
    const double most = matrix.job->group.max_grad_norm.value();
    return {most, most};
  }
  const auto& frobenius = dynamic_cast<const potentials::Frobenius&>(*matrix.job->rule.potential);
  return {potentials::Frobenius::length(matrix.whole.rows, matrix.whole.columns), frobenius.eps()};
}

/// One field of each matrix's goal, as a float64 vector.
at::Tensor goals_on(const Matrices& matrices, Pass pass, double NormGoal::* field,
                    at::Device device) {
  std::vector<int64_t> bits;
  for (const Matrix* matrix : matrices) {
    bits.push_back(std::bit_cast<int64_t>(goal_of(*matrix, pass).*field));
  }
  return linalg::integers_on(bits, device).view(at::kDouble).flatten();
}

/// The norm of this rank's fragment of each matrix. Only the first copy of a fragment counts.
at::Tensor local_norms(const Matrices& matrices, Pass pass, const at::TensorOptions& options) {
  const int self = matrices.front()->ranks().rank();
  const Matrices counted = select(matrices, [self](const Matrix& matrix) {
    return matrix.local && matrix.fragment_of(self)->copy == 0;
  });
  std::unordered_map<const Matrix*, at::Tensor> found;
  const auto batch_key = [](const Matrix& matrix) {
    return std::pair(matrix.job, matrix.local.value().shape());
  };
  for (const Matrices& alike : partition(counted, batch_key)) {
    auto matrix = alike.begin();
    for (const Job& batch : local_batches(alike)) {
      const at::Tensor norms = at::empty({std::ssize(batch.pieces)}, options);
      run_pass(batch, pass, norms);
      for (const at::Tensor& norm : norms.split(1)) found[*matrix++] = norm;
    }
  }
  const at::Tensor zero = at::zeros({1}, options);
  std::vector<at::Tensor> norms;
  for (const Matrix* matrix : matrices) norms.push_back(found.emplace(matrix, zero).first->second);
  return at::cat(norms);
}

void share(const Matrices& all, Pass pass, at::Tensor WholeScalings::* result) {
  const auto collective_key = [](const Matrix& matrix) {
    return std::pair(&matrix.ranks(), matrix.slot().param.device());
  };
  for (const Matrices& matrices : partition(all, collective_key)) {
    const auto [ranks, device] = collective_key(*matrices.front());
    const c10::DeviceGuard guard(device);
    // Norms are gathered, since a sum of their squares could overflow.
    const at::Tensor mine = local_norms(matrices, pass, at::device(device).dtype(at::kDouble));
    const at::Tensor norms = linalg::norms(ranks->all_gather(mine), 0).squeeze(0);
    // The factor may be out of float32's range, so its root is applied twice.
    const at::Tensor roots =
        goals_on(matrices, pass, &NormGoal::target, device)
            .sqrt_()
            .div_(at::maximum(norms, goals_on(matrices, pass, &NormGoal::floor, device)).sqrt_())
            .masked_fill_(norms.eq(0), 0);
    const std::vector<at::Tensor> pairs = roots.unsqueeze(1).repeat({1, 2}).unbind();
    for (size_t i = 0; i < matrices.size(); ++i) matrices[i]->scalings.*result = pairs[i];
  }
}

}  // namespace

void share_norms(const Matrices& matrices) {
  share(select(matrices, &Matrix::needs_clip_norm), Pass::MeasureGrad, &WholeScalings::grad);
  share(select(matrices, &Matrix::needs_step_norm), Pass::MeasureLookAhead,
        &WholeScalings::look_ahead);
}

}  // namespace rankone::engine::distributed
