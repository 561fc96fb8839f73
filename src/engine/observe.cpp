#include "engine/observe.h"

#include <limits>
#include <map>

#include "engine/paths.h"
#include "engine/reading.h"
#include "linalg/plain_math.h"

namespace rankone::engine {
namespace {

constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();

double number(const at::Tensor& scalar) { return scalar.item<double>(); }
double inner(const at::Tensor& a, const at::Tensor& b) { return number(a.mul(b).sum()); }

/// Copies of one matrix's arrays, shaped (out, in) as its potential sees them.
class Matrix {
 public:
  Matrix(const Job& job, const Piece& piece)
      : job_(job),
        piece_(piece),
        potential_(*job.rule.potential),
        last_{piece.slot->step.item<int64_t>(), piece.slot->index, piece.block},
        next_{last_.step + 1, last_.index, last_.block},
        momentum_(oriented(copies_of({&piece, 1}, &Weight::momentum))),
        dual_point_(oriented(copies_of({&piece, 1}, &Weight::param))
                        .mul_(job.rule.weight_decay / piece.shape_factor)) {}

  Observation observe() const {
    Observation seen{.constraint = constraint(), .gamma = kUnknown, .delta = kUnknown};
    seen.potential = value(last_);
    seen.fenchel_gap = seen.potential + inner(dual_point_, momentum_);
    seen.basis_variation = potential_.is_static() ? 0 : value(next_) - seen.potential;

    const double beta1 = job_.rule.beta1;
    const double beta2 = job_.rule.beta2;
    if (beta1 == beta2) {
      seen.gamma = seen.fenchel_gap;
      seen.delta = 0;
    } else if (beta2 > 0) {
      // The old momentum is gone, but N lies on the line through the new one and the gradient.
      const at::Tensor ahead =
          momentum_.lerp(oriented(gradients_of(job_, {&piece_, 1})), 1 - (beta1 / beta2));
      // Cloned, since a potential may hand out one buffer again and again.
      const at::Tensor direction = potential_.subgradient(ahead, last_).clone();
      seen.gamma = inner(direction.add(dual_point_), ahead);
      seen.delta =
          inner(direction.sub(potential_.subgradient(momentum_, last_)), ahead.sub(momentum_));
    }
    return seen;
  }

  /// (c / lambda) * gap. The theory's step is implicit, and ours is that step at the rate
  /// lr / (1 - lr * lambda). Written out, the factor stays finite at lambda = 0.
  double lyapunov_excess() const {
    const Rule& rule = job_.rule;
    const double lr = next_learning_rate();
    const double decay = lr * rule.weight_decay;
    const double factor = lr * piece_.shape_factor * rule.beta1 /
                          ((decay * (1 - rule.beta1)) + ((1 - decay) * (1 - rule.beta2)));
    return factor * (value(next_) + inner(dual_point_, momentum_));
  }

 private:
  at::Tensor oriented(const at::Tensor& batch) const {
    return job_.group.transposed ? batch[0].mT() : batch[0];
  }

  double value(Draw draw) const { return number(potential_.value(momentum_, draw)); }

  double constraint() const {
    if (job_.rule.weight_decay == 0) return 0;
    try {
      return number(potential_.dual_norm(dual_point_, last_));
    } catch (const c10::NotImplementedError&) {
      return kUnknown;
    }
  }

  double next_learning_rate() const {
    const Group& group = job_.group;
    const double lr =
        (group.device_lr.defined() ? number(group.device_lr) : group.lr) * job_.rule.lr_ratio;
    if (next_.step >= group.warmup_steps) return lr;
    return lr * static_cast<double>(next_.step) / static_cast<double>(group.warmup_steps);
  }

  const Job& job_;
  const Piece& piece_;
  const Potential& potential_;
  Draw last_;
  Draw next_;
  at::Tensor momentum_;
  at::Tensor dual_point_;
};

/// Calls `visit` with each of one slot's matrices and its block.
void visit_matrices(const Group& group, const Weight& slot, const LossScale& loss_scale,
                    const std::function<void(const Matrix&, int64_t)>& visit) {
  const linalg::PlainMathGuard guard;
  read_matrices(group, {slot}, loss_scale, [&](const Job& job, std::span<const Piece> batch) {
    for (const Piece& piece : batch) visit(Matrix(job, piece), piece.block);
  });
}

}  // namespace

std::vector<Observation> observe(std::span<Group> groups, const LossScale& loss_scale) {
  std::vector<Observation> observations;
  for (Group& group : groups) {
    bind_state(group);
    for (const Weight& slot : group.weights) {
      if (!slot.grad.defined() || !slot.step.defined()) continue;
      std::map<int64_t, Observation> by_block;
      visit_matrices(group, slot, loss_scale, [&](const Matrix& matrix, int64_t block) {
        by_block[block] = matrix.observe();
      });
      const bool is_whole =
          group.split.size() <= 1 && stacking_of(slot.param.sizes(), group.layout).count == 1;
      for (auto& [block, seen] : by_block) {
        seen.name = is_whole ? slot.name : c10::str(slot.name, "[", block, "]");
        observations.push_back(std::move(seen));
      }
    }
  }
  return observations;
}

double lyapunov_excess(std::span<Group> groups) {
  double sum = 0;
  for (Group& group : groups) {
    bind_state(group);
    // No step has vouched for this state yet.
    check_group(group);
    for (const Weight& slot : group.weights) {
      if (!slot.step.defined()) continue;
      visit_matrices(group, slot, {},
                     [&](const Matrix& matrix, int64_t) { sum += matrix.lyapunov_excess(); });
    }
  }
  return sum;
}

}  // namespace rankone::engine
