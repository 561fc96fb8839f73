#include "engine/distributed/step.h"

#include <deque>
#include <utility>

#include "engine/distributed/exchange.h"
#include "engine/distributed/norms.h"
#include "engine/paths.h"
#include "engine/slots.h"

namespace rankone::engine::distributed {
namespace {

/// Owns what the matrices point to. They are in the order of the parameters, on every rank.
class SharedStep {
 public:
  explicit SharedStep(const LossScale& loss_scale) : loss_scale_(loss_scale) {}

  void add(const Group& group) {
    const size_t first_job = jobs_.size();
    for (const Weight& original : group.weights) {
      if (!original.grad.defined() || !is_shared(original, group)) continue;
      originals_.push_back(&original);
      const Weight& slot = slots_.emplace_back(staged(original));
      const size_t jobs = jobs_for(slot, group, first_job);
      for (size_t rule = 0; rule < group.rules.size(); ++rule) {
        for (Matrix& matrix : matrices_of(slot, group, rule)) {
          matrix.job = &jobs_[jobs + rule].job;
          all_.push_back(&matrices_.emplace_back(std::move(matrix)));
        }
      }
    }
  }

  void run(c10::function_ref<void()> other_work) {
    share_norms(all_);
    bool has_local_work = true;
    const auto local_work = [&] {
      if (!std::exchange(has_local_work, false)) return;
      step_local_matrices();
      other_work();
    };
    // One process group at a time: NCCL can deadlock if ranks interleave two in different orders.
    const auto process_group = [](const Matrix& matrix) { return &matrix.ranks(); };
    for (const Matrices& matrices : partition(select(all_, &Matrix::needs_owner), process_group)) {
      exchange(plan_buckets(matrices), local_work);
    }
    local_work();
    count_work();
    finish();
  }

 private:
  struct Entry {
    const Weight* like;
    Job job;
  };

  /// Where the group's jobs for slots of this kind start, one for each rule.
  size_t jobs_for(const Weight& slot, const Group& group, size_t first) {
    for (; first < jobs_.size(); first += group.rules.size()) {
      if (kind_of(jobs_[first].like) == kind_of(&slot)) return first;
    }
    for (const Rule& rule : group.rules) {
      const Rule& own = rules_.emplace_back(rule_of_matrices(rule));
      jobs_.push_back({&slot, job_for(slot, group, own, loss_scale_)});
    }
    return first;
  }

  void step_local_matrices() const {
    const auto is_local = [](const Matrix& matrix) { return matrix.local && !matrix.needs_owner; };
    for (const Matrices& alike : partition(select(all_, is_local), job_key)) {
      run_job(local_job(alike));
    }
  }

  void count_work() const {
    for (const Matrix* matrix : all_) {
      Collectives& ranks = matrix->ranks();
      if (!matrix->local || !is_matrix_rule(matrix->job->rule)) continue;
      if (matrix->needs_owner && matrix->owner != ranks.rank()) continue;
      ++ranks.counts.matrices;
      ranks.counts.flops += flops_of(*matrix);
    }
  }

  void finish() const {
    std::vector<const Weight*> stepped;
    for (size_t i = 0; i < slots_.size(); ++i) {
      unstage(slots_[i], *originals_[i]);
      stepped.push_back(&slots_[i]);
    }
    for_each_kind(std::move(stepped), [&](auto alike) { count_step(alike, loss_scale_); });
  }

  const LossScale& loss_scale_;
  std::vector<const Weight*> originals_;
  std::deque<Weight> slots_;
  std::deque<Rule> rules_;
  std::deque<Entry> jobs_;
  std::deque<Matrix> matrices_;
  Matrices all_;
};

}  // namespace

bool is_shared(const Weight& slot, const Group& group) {
  return slot.sharding &&
         (!slot.sharding->is_replicated() || std::ranges::any_of(group.rules, is_matrix_rule));
}

void step_shared(std::span<const Group> groups, const LossScale& loss_scale,
                 c10::function_ref<void()> other_work) {
  SharedStep step(loss_scale);
  for (const Group& group : groups) step.add(group);
  step.run(other_work);
}

}  // namespace rankone::engine::distributed
