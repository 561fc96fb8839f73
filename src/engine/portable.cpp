#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/full.h>
#include <ATen/ops/hardshrink.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include <cmath>

#include "engine/directions.h"
#include "engine/path.h"
#include "engine/rounding.h"
#include "linalg/normalize.h"

namespace rankone::engine {
namespace {

at::Tensor unclipped_gradients_of(const Job& job, Batch batch) {
  at::Tensor grad = read_array(job, batch, &Arrays::grad);
  if (job.loss_scale.found_inf.defined()) grad.masked_fill_(job.loss_scale.found_inf.ne(0), 0);
  if (job.loss_scale.scale.defined()) grad.div_(job.loss_scale.scale);
  if (job.group.maximize) grad.neg_();
  return grad;
}

at::Tensor scale_(const at::Tensor& values, Batch batch, at::Tensor WholeScalings::* which) {
  const at::Tensor factors = scalings_of(batch, which).to(values.options()).view({-1, 2, 1, 1});
  return values.mul_(factors.select(1, 0)).mul_(factors.select(1, 1));
}

at::Tensor look_ahead_of(const Rule& rule, const at::Tensor& momentum, const at::Tensor& grad) {
  return momentum.mul(rule.beta1).add_(grad, 1 - rule.beta1);
}

at::Tensor find(const Job& job, Batch batch, const at::Tensor& ahead) {
  if (job.traits.form == Traits::Form::NewtonSchulz)
    return orthogonalize(ahead, job.traits.newton_schulz);
  return directions_of(job, batch, ahead);
}

/// One step on batch of one shape. Values that differ between batch are (count, 1, 1) tensors.
class BatchStep {
 public:
  BatchStep(const Job& job, Batch batch)
      : job_(job),
        batch_(batch),
        options_(job.options),
        draws_(draws_of(batch)),
        step_(draws_.step.to(options_).view({-1, 1, 1})) {
    if (job.loss_scale.found_inf.defined()) skip_ = job.loss_scale.found_inf.ne(0);
  }

  void run() const { apply(job_.rule.is_adam() ? adam_direction() : potential_direction()); }

  at::Tensor gather(at::Tensor Arrays::* array) const { return read_array(job_, batch_, array); }

  void scatter(at::Tensor values, at::Tensor Arrays::* array) const {
    const std::vector<at::Tensor> targets = views_of(batch_, array);
    values = values.to(targets.front().scalar_type());
    if (skip_.defined()) values = at::where(skip_, at::stack(targets), values);
    at::_foreach_copy_(targets, values.unbind());
  }

  /// A momentum that has decayed into denormals would slow every later step.
  void scatter_state(at::Tensor& values, at::Tensor Arrays::* array) const {
    at::hardshrink_out(values, values, linalg::smallest_normal(values));
    scatter(values, array);
  }

  at::Tensor look_ahead() const {
    const Rule& rule = job_.rule;
    const at::Tensor grad = read_gradients(job_, batch_);
    at::Tensor momentum = gather(&Arrays::momentum);
    at::Tensor ahead = look_ahead_of(rule, momentum, grad);
    momentum.mul_(rule.beta2).add_(grad, 1 - rule.beta2);
    scatter_state(momentum, &Arrays::momentum);
    return ahead;
  }

  at::Tensor potential_direction() const {
    if (batch_.front().scalings != nullptr && !job_.rule.is_entrywise()) {
      return scale_(look_ahead(), batch_, &WholeScalings::look_ahead);
    }
    return find(job_, batch_, look_ahead());
  }

  /// 1 - beta^step
  at::Tensor bias(double beta) const { return step_.mul(std::log(beta)).expm1_().neg_(); }

  at::Tensor adam_direction() const {
    const Rule& rule = job_.rule;
    const at::Tensor grad = read_gradients(job_, batch_);
    at::Tensor first = gather(&Arrays::momentum).mul_(rule.beta1).add_(grad, 1 - rule.beta1);
    scatter_state(first, &Arrays::momentum);
    at::Tensor second =
        gather(&Arrays::second_moment).mul_(rule.beta2).addcmul_(grad, grad, 1 - rule.beta2);
    scatter_state(second, &Arrays::second_moment);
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
    const at::Tensor weights = gather(&Arrays::param);
    // A batch has one shape factor. Decay and step are summed first, so that the
    // weight is rounded once.
    direction = direction.mul(lr.mul(batch_.front().shape_factor));
    if (job_.rule.weight_decay != 0) direction.addcmul_(weights, lr.mul(job_.rule.weight_decay));
    weights.sub_(direction);
    direction.reset();
    if (job_.group.stochastic_rounding && job_.like.param.element_size() == 2) {
      round_randomly_(weights, batch_, draws_.step, job_.group.seed);
    }
    scatter(weights, &Arrays::param);
  }

 private:
  const Job& job_;
  Batch batch_;
  at::TensorOptions options_;
  Draws draws_;
  at::Tensor step_;
  at::Tensor skip_;
};

class PortablePath final : public Path {
 public:
  using Path::Path;

  void step(std::span<Matrix> matrices) override {
    // A CPU gains nothing from large batches, and malloc holds on to more than their live bytes.
    const int64_t copies = job_.like.param.is_cpu() ? 4 * kLiveCopies : kLiveCopies;
    for (const Batch batch : batches_of(matrices, job_.most_elements(copies)))
      BatchStep(job_, batch).run();
  }

  at::Tensor norms(Batch batch, Measured what) override {
    const at::Tensor measured =
        what == Measured::Grad
            ? unclipped_gradients_of(job_, batch)
            : look_ahead_of(job_.rule, read_array(job_, batch, &Arrays::momentum),
                            read_gradients(job_, batch));
    return linalg::norms(measured.to(at::kDouble), {1, 2}).flatten();
  }

  void look_ahead(Batch batch, const at::Tensor& out) override {
    out.copy_(BatchStep(job_, batch).look_ahead());
  }

  at::Tensor directions(Batch batch, at::TensorList look_aheads) override {
    return find(job_, batch, at::stack(look_aheads));
  }

  void apply(Batch batch, const at::Tensor& directions) override {
    BatchStep(job_, batch).apply(directions.to(job_.options));
  }
};

}  // namespace

std::unique_ptr<Path> portable_path(const Job& job) { return std::make_unique<PortablePath>(job); }

at::Tensor read_array(const Job& job, Batch batch, at::Tensor Arrays::* array) {
  return at::stack(views_of(batch, array)).to(job.options);
}

at::Tensor read_gradients(const Job& job, Batch batch) {
  at::Tensor grad = unclipped_gradients_of(job, batch);
  if (const auto most = job.group.max_grad_norm) {
    if (batch.front().scalings != nullptr) return scale_(grad, batch, &WholeScalings::grad);
    return linalg::normalize_matrices(grad, *most).mul_(*most);
  }
  return grad;
}

}  // namespace rankone::engine
