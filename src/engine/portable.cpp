#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/full.h>
#include <ATen/ops/hardshrink.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include <cmath>

#include "engine/paths.h"
#include "engine/rounding.h"
#include "linalg/normalize.h"

namespace rankone::engine {
namespace {

std::vector<at::Tensor> views(std::span<const Piece> pieces, at::Tensor Weight::* array) {
  std::vector<at::Tensor> result;
  result.reserve(pieces.size());
  for (const Piece& piece : pieces) result.push_back(piece.view(piece.slot->*array));
  return result;
}

at::Tensor unclipped_gradients_of(const Job& job, std::span<const Piece> pieces) {
  at::Tensor grad = copies_of(pieces, &Weight::grad);
  if (job.loss_scale.found_inf.defined()) grad.masked_fill_(job.loss_scale.found_inf.ne(0), 0);
  if (job.loss_scale.scale.defined()) grad.div_(job.loss_scale.scale);
  if (job.group.maximize) grad.neg_();
  return grad;
}

at::Tensor scale_(const at::Tensor& values, std::span<const Piece> fragments,
                  at::Tensor WholeScalings::* which) {
  const at::Tensor factors = scalings_of(fragments, which).to(values.options()).view({-1, 2, 1, 1});
  return values.mul_(factors.select(1, 0)).mul_(factors.select(1, 1));
}

/// One step on pieces of one shape. Values that differ between pieces are (count, 1, 1) tensors.
class BatchStep {
 public:
  BatchStep(const Job& job, std::span<const Piece> pieces)
      : job_(job),
        pieces_(pieces),
        options_(job.first_slot().momentum.options()),
        draws_(draws_of(pieces)),
        step_(draws_.step.to(options_).view({-1, 1, 1})) {
    if (job.loss_scale.found_inf.defined()) skip_ = job.loss_scale.found_inf.ne(0);
  }

  void run() const {
    if (job_.take_directions) return job_.take_directions(pieces_, potential_direction());
    apply(job_.rule.is_adam() ? adam_direction() : potential_direction());
  }

  void run(kernels::Pass pass, const at::Tensor& values) const {
    if (pass == kernels::Pass::Apply) return apply(values.to(options_));
    if (pass == kernels::Pass::LookAhead) {
      values.copy_(look_ahead());
      return;
    }
    const at::Tensor measured =
        pass == kernels::Pass::MeasureGrad
            ? unclipped_gradients_of(job_, pieces_)
            : look_ahead_of(job_.rule, gather(&Weight::momentum), gradients_of(job_, pieces_));
    values.copy_(linalg::norms(measured.to(at::kDouble), {1, 2}).flatten());
  }

 private:
  at::Tensor gather(at::Tensor Weight::* array) const { return copies_of(pieces_, array); }

  void scatter(at::Tensor values, at::Tensor Weight::* array) const {
    const std::vector<at::Tensor> targets = views(pieces_, array);
    values = values.to(targets.front().scalar_type());
    if (skip_.defined()) values = at::where(skip_, at::stack(targets), values);
    at::_foreach_copy_(targets, values.unbind());
  }

  /// A momentum that has decayed into denormals would slow every later step.
  void scatter_state(at::Tensor& values, at::Tensor Weight::* array) const {
    at::hardshrink_out(values, values, linalg::smallest_normal(values));
    scatter(values, array);
  }

  at::Tensor look_ahead() const {
    const Rule& rule = job_.rule;
    const at::Tensor grad = gradients_of(job_, pieces_);
    at::Tensor momentum = gather(&Weight::momentum);
    at::Tensor ahead = look_ahead_of(rule, momentum, grad);
    momentum.mul_(rule.beta2).add_(grad, 1 - rule.beta2);
    scatter_state(momentum, &Weight::momentum);
    return ahead;
  }

  at::Tensor potential_direction() const {
    if (pieces_.front().scalings != nullptr && !is_elementwise(job_.rule)) {
      return scale_(look_ahead(), pieces_, &WholeScalings::look_ahead);
    }
    return directions_of(job_, look_ahead(), draws_);
  }

  /// 1 - beta^step
  at::Tensor bias(double beta) const { return step_.mul(std::log(beta)).expm1_().neg_(); }

  at::Tensor adam_direction() const {
    const Rule& rule = job_.rule;
    const at::Tensor grad = gradients_of(job_, pieces_);
    at::Tensor first = gather(&Weight::momentum).mul_(rule.beta1).add_(grad, 1 - rule.beta1);
    scatter_state(first, &Weight::momentum);
    at::Tensor second =
        gather(&Weight::second_moment).mul_(rule.beta2).addcmul_(grad, grad, 1 - rule.beta2);
    scatter_state(second, &Weight::second_moment);
    if (rule.bias_correction) {
      first.div_(bias(rule.beta1));
      second.div_(bias(rule.beta2));
    }
    return first.div_(second.sqrt_().add_(rule.adam_eps));
  }

  at::Tensor learning_rate() const {
    const Group& group = job_.group;
    at::Tensor lr = job_.device_lr.defined() ? job_.device_lr : at::full({}, group.lr, options_);
    lr = lr.mul(job_.rule.lr_ratio);
    if (group.warmup_steps == 0) return lr;
    return step_.div(group.warmup_steps).clamp_max_(1).mul_(lr);
  }

  void apply(at::Tensor direction) const {
    const at::Tensor lr = learning_rate();
    const at::Tensor weights = gather(&Weight::param);
    // A batch has one shape factor. Decay and step are summed first, so that the
    // weight is rounded once.
    direction = direction.mul(lr.mul(pieces_.front().shape_factor));
    if (job_.rule.weight_decay != 0) direction.addcmul_(weights, lr.mul(job_.rule.weight_decay));
    weights.sub_(direction);
    direction.reset();
    if (job_.group.stochastic_rounding && job_.first_slot().param.element_size() == 2) {
      round_randomly_(weights, pieces_, draws_.step, job_.group.seed);
    }
    scatter(weights, &Weight::param);
  }

  const Job& job_;
  std::span<const Piece> pieces_;
  at::TensorOptions options_;
  Draws draws_;
  at::Tensor step_;
  at::Tensor skip_;
};

}  // namespace

at::Tensor copies_of(std::span<const Piece> pieces, at::Tensor Weight::* array) {
  return at::stack(views(pieces, array)).to(pieces.front().slot->momentum.options());
}

at::Tensor gradients_of(const Job& job, std::span<const Piece> pieces) {
  at::Tensor grad = unclipped_gradients_of(job, pieces);
  if (const auto most = job.group.max_grad_norm) {
    if (pieces.front().scalings != nullptr) return scale_(grad, pieces, &WholeScalings::grad);
    return linalg::normalize_matrices(grad, *most).mul_(*most);
  }
  return grad;
}

at::Tensor look_ahead_of(const Rule& rule, const at::Tensor& momentum, const at::Tensor& grad) {
  return momentum.mul(rule.beta1).add_(grad, 1 - rule.beta1);
}

at::Tensor checked_directions(const Potential& potential, const at::Tensor& batch,
                              const Draws& draws) {
  at::Tensor result = potential.directions(batch, draws);
  TORCH_CHECK_VALUE(result.sizes() == batch.sizes(), potential.name(),
                    " must return directions of shape ", batch.sizes(), ", but returned ",
                    result.sizes());
  return result;
}

at::Tensor directions_of(const Job& job, const at::Tensor& stored, const Draws& draws) {
  const at::Tensor batch = job.group.transposed ? stored.mT() : stored;
  const at::Tensor result = checked_directions(*job.rule.potential, batch, draws);
  return (job.group.transposed ? result.mT() : result).to(stored.options());
}

void run_portable(Job job) {
  // A CPU gains nothing from large batches, and malloc holds on to more than their live bytes.
  const int64_t copies = job.first_slot().param.is_cpu() ? 4 * kLiveCopies : kLiveCopies;
  for (const std::span<const Piece> batch : batches_of(job.pieces, job.most_elements(copies))) {
    BatchStep(job, batch).run();
  }
}

void run_portable_pass(const Job& job, kernels::Pass pass, const at::Tensor& values) {
  BatchStep(job, job.pieces).run(pass, values);
}

}  // namespace rankone::engine
