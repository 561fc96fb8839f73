#include "engine/distributed/norms.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <cmath>
#include <limits>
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

/// The root of one field of each matrix's goal.
at::Tensor goal_roots(const Matrices& matrices, Measured what, double NormGoal::* field) {
  const Job& job = *matrices.front()->job;
  const double most = job.dtype() == at::kDouble ? std::numeric_limits<double>::max()
                                                 : std::numeric_limits<float>::max();
  std::vector<at::Scalar> roots;
  for (const SharedMatrix* matrix : matrices) {
    roots.emplace_back(std::min(std::sqrt(goal_of(*matrix, what).*field), most));
  }
  return linalg::numbers_on(roots, job.options);
}

/// The root of the norm of what this rank holds of each matrix. Only a shard's first copy counts.
at::Tensor local_roots(const Matrices& matrices, Measured what) {
  const int self = matrices.front()->ranks().rank();
  std::vector<Part> parts = locals_of(select(matrices, [self](const SharedMatrix& matrix) {
    return matrix.is_held() && matrix.copy_on(self) == 0;
  }));
  std::ranges::stable_sort(parts, {}, [](const Part& part) {
    return std::pair(reinterpret_cast<uintptr_t>(part.of->job), part.matrix.shape());
  });
  std::unordered_map<const SharedMatrix*, std::vector<at::Tensor>> found;
  size_t most = 1;
  auto part = parts.begin();
  for_each_batch(parts, [&](Path& path, Batch batch) {
    for (const at::Tensor& root : path.norm_roots(batch, what).split(1)) {
      std::vector<at::Tensor>& own = found[part++->of];
      own.push_back(root);
      most = std::max(most, own.size());
    }
  });
  const at::Tensor zero = at::zeros({1}, matrices.front()->job->options);
  std::vector<at::Tensor> roots;
  for (const SharedMatrix* matrix : matrices) {
    std::vector<at::Tensor>& own = found[matrix];
    own.resize(most, zero);
    roots.insert(roots.end(), own.begin(), own.end());
  }
  const at::Tensor all = at::cat(roots);
  return most == 1 ? all : linalg::joined_norm_roots(all.view({std::ssize(matrices), -1}).t());
}

// A norm, and so a factor, may be out of float32's range, and not every device has float64. So all
// of this works on their roots, and a factor's root is applied twice.
void share(const Matrices& all, Measured what, at::Tensor WholeScalings::* result) {
  const auto collective_key = [](const SharedMatrix& matrix) {
    return std::tuple(&matrix.ranks(), matrix.job->options.device(), matrix.job->dtype());
  };
  for (const Matrices& matrices : partition(all, collective_key)) {
    const SharedMatrix& first = *matrices.front();
    const c10::DeviceGuard guard(first.job->options.device());
    const at::Tensor roots =
        linalg::joined_norm_roots(first.ranks().all_gather(local_roots(matrices, what)));
    const at::Tensor factors =
        goal_roots(matrices, what, &NormGoal::target)
            .div_(at::maximum(roots, goal_roots(matrices, what, &NormGoal::floor)))
            .masked_fill_(roots.eq(0), 0);
    const std::vector<at::Tensor> pairs = factors.unsqueeze(1).repeat({1, 2}).unbind();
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
