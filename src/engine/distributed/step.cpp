#include "engine/distributed/step.h"

#include <deque>
#include <optional>
#include <utility>

#include "engine/distributed/checks.h"
#include "engine/distributed/copies.h"
#include "engine/distributed/exchange.h"
#include "engine/distributed/norms.h"
#include "engine/distributed/own_state.h"
#include "engine/step.h"

namespace rankone::engine::distributed {
namespace {

/// Adds the shared weights to the plan, and returns their matrices in the same order on every rank.
std::deque<SharedMatrix> plan_shared(std::span<const Group> groups, Plan& plan) {
  std::deque<SharedMatrix> matrices;
  for (const Group& group : groups) {
    for (const Weight& weight : group.weights) {
      if (!weight.grad.defined() || !is_shared(weight, group)) continue;
      const Arrays& arrays = plan.add_arrays(group, weight);
      for (size_t rule = 0; rule < group.rules.size(); ++rule) {
        const Job& job = plan.job_for(group, rule, arrays);
        for (SharedMatrix& matrix : shared_matrices(arrays, group, rule)) {
          matrices.emplace_back(std::move(matrix)).job = &job;
        }
      }
    }
  }
  return matrices;
}

void step_without_owners(const Matrices& all, FirstError& failure) {
  const auto is_local = [](const SharedMatrix& matrix) {
    return matrix.is_held() && !matrix.needs_owner;
  };
  for (const Matrices& alike : partition(select(all, is_local), job_key)) {
    std::vector<Matrix> local;
    for (const Part& part : locals_of(alike)) local.push_back(part.matrix);
    failure.attempt([&] { path_for(*alike.front()->job)->step(local); });
  }
}

void count_work(const Matrices& all) {
  for (const SharedMatrix* matrix : all) {
    Collectives& ranks = matrix->ranks();
    if (!matrix->is_held() || !is_matrix_rule(matrix->job->rule)) continue;
    if (matrix->needs_owner && matrix->owner != ranks.rank()) continue;
    ++ranks.counts.matrices;
    ranks.counts.flops += flops_of(*matrix);
  }
}

}  // namespace

void step(std::span<Group> groups, const LossScale& loss_scale, const std::exception_ptr& refusal) {
  const bool overflowed = loss_scale.is_known_to_have_overflowed();
  std::optional<Step> unshared;
  check_step_together(groups, overflowed, refusal, [&] {
    if (!overflowed) unshared.emplace(groups, loss_scale, is_shared);
  });
  if (!unshared) return;
  compare_copies(groups);

  Plan plan(loss_scale);
  std::deque<SharedMatrix> shared = plan_shared(groups, plan);
  Matrices all;
  for (SharedMatrix& matrix : shared) all.push_back(&matrix);

  share_norms(all);
  FirstError failure(/*is_kept=*/may_fail_midway(groups));
  bool has_local_work = true;
  const auto local_work = [&] {
    if (!std::exchange(has_local_work, false)) return;
    step_without_owners(all, failure);
    failure.attempt([&] { unshared->run(); });
  };
  // One process group at a time: NCCL can deadlock if ranks interleave two in different orders.
  const auto process_group = [](const SharedMatrix& matrix) { return &matrix.ranks(); };
  for (const Matrices& matrices :
       partition(select(all, &SharedMatrix::needs_owner), process_group)) {
    exchange(plan_buckets(matrices), local_work, failure);
  }
  local_work();
  share_own_state(all);
  count_work(all);
  plan.finish();
  if (failure.is_kept()) raise_together(groups, failure);
}

}  // namespace rankone::engine::distributed
