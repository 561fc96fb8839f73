#include <rankone/potentials.h>

#include <cmath>

#include "engine/paths.h"
#include "kernels/random.h"
#include "linalg/backend.h"
#include "linalg/newton_schulz.h"

namespace rankone::engine {
namespace {

using kernels::Pass;

template <class T>
const T* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<const T*>(tensor.const_data_ptr()) : nullptr;
}

kernels::PassArguments arguments_of(const Job& job) {
  const Rule& rule = job.rule;
  return {.weight_dtype = linalg::kernel_dtype(job.first_slot().param.scalar_type()),
          .grad_dtype = linalg::kernel_dtype(job.first_slot().grad.scalar_type()),
          .packed_dtype = linalg::kernel_dtype(job.first_slot().momentum.scalar_type()),
          .stochastic_rounding = job.group.stochastic_rounding,
          .maximize = job.group.maximize,
          .lr = job.group.lr,
          .lr_ratio = rule.lr_ratio,
          .weight_decay = rule.weight_decay,
          .beta1 = rule.beta1,
          .beta2 = rule.beta2,
          .adam_eps = rule.adam_eps,
          .bias_correction = rule.is_adam() && rule.bias_correction,
          .log_beta1 = std::log(rule.beta1),
          .log_beta2 = std::log(rule.beta2),
          .warmup_steps = job.group.warmup_steps,
          .device_lr = data_or_null<void>(job.device_lr),
          .loss_scale = data_or_null<float>(job.loss_scale.scale),
          .found_inf = data_or_null<float>(job.loss_scale.found_inf),
          .grad_scalings = nullptr,
          .look_ahead_scalings = nullptr,
          .packed = nullptr};
}

/// Runs a job's batches through a backend's passes, with scratch memory that they all reuse.
class FusedStep {
 public:
  FusedStep(Job& job, const kernels::Backend& backend)
      : job_(job),
        backend_(backend),
        state_dtype_(job.first_slot().momentum.scalar_type()),
        device_(job.first_slot().param.device()) {}

  void run() {
    using namespace potentials;
    const Potential* potential = job_.rule.potential.get();
    if (is_elementwise(job_.rule)) {
      begin(job_.pieces);
      run_pass(job_.rule.is_adam() ? Pass::AdamStep : Pass::SignStep);
    } else if (const auto* frobenius = dynamic_cast<const Frobenius*>(potential)) {
      scaled_steps(*frobenius);
    } else if (const auto* nuclear = dynamic_cast<const Nuclear*>(potential)) {
      newton_schulz_steps(nuclear->newton_schulz(), nullptr);
    } else if (const auto* split = dynamic_cast<const SplitNuclear*>(potential);
               split != nullptr && !job_.group.max_grad_norm) {  // Clipping spans the blocks.
      newton_schulz_steps(split->block_potential().newton_schulz(), split);
    } else if (const auto* row_norm = dynamic_cast<const RowNorm*>(potential);
               row_norm != nullptr && row_norm->basis() == Basis::Hadamard) {
      hadamard_steps(*row_norm);
    } else {
      packed_steps();
    }
  }

  void run(Pass pass, const at::Tensor& values) {
    begin(job_.pieces, /*clips=*/pass != Pass::MeasureGrad && pass != Pass::Apply);
    if (pass == Pass::LookAhead || pass == Pass::Apply) return run_pass(pass, values);
    measure(pass, {1, 0}, norms_);
    const at::Tensor scalings = norms_.tensor({values.size(0), 2}, at::kDouble);
    const at::Tensor inverses = scalings.select(1, 0).mul(scalings.select(1, 1));
    values.copy_(inverses.reciprocal().masked_fill_(inverses.eq(0), 0));
  }

 private:
  std::vector<std::span<const Piece>> batches(std::span<Piece> pieces, int64_t copies) const {
    const auto preferred = backend_.batch_bytes() / static_cast<int64_t>(elementSize(state_dtype_));
    return batches_of(pieces, std::min(preferred, job_.most_elements(copies)));
  }

  /// Points the following passes at these pieces, and measures their gradients for clipping.
  void begin(std::span<const Piece> pieces, bool clips = true) {
    arguments_ = arguments_of(job_);
    blocks_.clear();
    for (const Piece& stored : pieces) {
      const Piece piece = stored.flattened();
      const Weight& slot = *piece.slot;
      blocks_.push_back({
          .weight = slot.param.mutable_data_ptr(),
          .grad = slot.grad.const_data_ptr(),
          .momentum = slot.momentum.mutable_data_ptr(),
          .second_moment = job_.rule.is_adam() ? slot.second_moment.mutable_data_ptr() : nullptr,
          .steps_done = slot.step.const_data_ptr<int64_t>(),
          .offset = piece.offset,
          .rows = piece.rows,
          .columns = piece.columns,
          .pitch = piece.pitch,
          .rounding_stream =
              kernels::stream_of(kernels::Purpose::Rounding, job_.group.seed, slot.index, 0),
          .shape_factor = piece.shape_factor,
          .place_shift = piece.place_shift,
          .place_skip = piece.place_skip,
      });
    }
    if (const auto most = job_.group.max_grad_norm; most && clips) {
      arguments_.grad_scalings = pieces[0].scalings != nullptr
                                     ? given(pieces, &WholeScalings::grad, clips_)
                                     : measure(Pass::MeasureGrad, {*most, *most}, clips_);
    }
  }

  static const kernels::Scaling* given(std::span<const Piece> fragments,
                                       at::Tensor WholeScalings::* which, linalg::Scratch& memory) {
    const at::Tensor scalings = memory.tensor({std::ssize(fragments), 2}, at::kDouble);
    return data_or_null<kernels::Scaling>(scalings.copy_(scalings_of(fragments, which)));
  }

  const kernels::Scaling* measure(Pass pass, kernels::NormGoal goal, linalg::Scratch& memory) {
    auto* scalings = static_cast<kernels::Scaling*>(
        memory.take(std::ssize(blocks_) * int64_t{sizeof(kernels::Scaling)}));
    backend_.measure(pass, blocks_, arguments_, goal, scalings, workspace_);
    return scalings;
  }

  void run_pass(Pass pass) { backend_.run(pass, blocks_, arguments_); }

  void run_pass(Pass pass, const at::Tensor& packed) {
    arguments_.packed = packed.mutable_data_ptr();
    arguments_.packed_dtype = linalg::kernel_dtype(packed.scalar_type());
    run_pass(pass);
  }

  void apply(std::span<const Piece> batch, const at::Tensor& directions) {
    if (job_.take_directions) return job_.take_directions(batch, directions);
    run_pass(Pass::Apply, directions);
  }

  at::Tensor look_ahead(std::span<const Piece> batch, at::ScalarType dtype) {
    at::Tensor packed = packed_.tensor({std::ssize(batch), batch[0].rows, batch[0].columns}, dtype);
    // A step that overflowed writes nothing, and a potential should not be shown stale memory.
    if (job_.loss_scale.found_inf.defined()) packed.zero_();
    run_pass(Pass::LookAhead, packed);
    return packed;
  }

  void scaled_steps(const potentials::Frobenius& frobenius) {
    for (const std::span<const Piece> batch : batches(job_.pieces, 1)) {
      begin(batch);
      const double length = potentials::Frobenius::length(batch[0].rows, batch[0].columns);
      arguments_.look_ahead_scalings =
          batch[0].scalings != nullptr
              ? given(batch, &WholeScalings::look_ahead, norms_)
              : measure(Pass::MeasureLookAhead, {length, frobenius.eps()}, norms_);
      run_pass(Pass::ScaledStep);
    }
  }

  /// The norm comes first, so that the look-ahead is packed already normalized and narrowed.
  void newton_schulz_steps(const NewtonSchulzOptions& options,
                           const potentials::SplitNuclear* split) {
    std::vector<Piece> pieces =
        split == nullptr ? job_.pieces : row_blocks(job_.pieces, *split, job_.group.transposed);
    const at::Tensor& weight = job_.first_slot().param;
    const auto dtype_for = [&](int64_t side) {
      return linalg::iteration_dtype(options, weight, side);
    };
    // Five arrays at most, counted in the state's dtype.
    const auto copies = kernels::ceil_div(5 * static_cast<int64_t>(elementSize(dtype_for(1))),
                                          static_cast<int64_t>(elementSize(state_dtype_)));
    for (const std::span<const Piece> batch : batches(pieces, copies)) {
      begin(batch);
      arguments_.look_ahead_scalings = measure(Pass::MeasureLookAhead, {1, options.eps}, norms_);
      at::Tensor packed = look_ahead(batch, dtype_for(std::min(batch[0].rows, batch[0].columns)));
      apply(batch, linalg::iterate(std::move(packed), options, workspace_));
    }
  }

  /// The batch's directions from its packed look-aheads, through the potential's own ATen code.
  void direct_in_place(std::span<const Piece> batch, const at::Tensor& packed) const {
    // Half of the cap holds the batch, and half the potential's temporaries.
    const int64_t at_once =
        std::max<int64_t>(1, job_.most_elements(2 * kLiveCopies) / batch[0].elements());
    for (int64_t first = 0; first < std::ssize(batch); first += at_once) {
      const at::Tensor some = packed.slice(0, first, first + at_once);
      const at::Tensor result =
          directions_of(job_, some, draws_of(batch.subspan(first, some.size(0))));
      some.copy_(result.is_alias_of(some) ? result.clone() : result);
    }
  }

  void hadamard_steps(const potentials::RowNorm& row_norm) {
    for (const std::span<const Piece> batch : batches(job_.pieces, 2)) {
      begin(batch);
      std::vector<kernels::KeySource> keys;
      for (const Piece& piece : batch) {
        const int64_t stream = kernels::stream_of(kernels::Purpose::Basis, row_norm.seed(),
                                                  piece.slot->index, piece.block);
        // The stored count is one behind the step being taken.
        keys.push_back({piece.slot->step.const_data_ptr<int64_t>(), stream + 1});
      }
      kernels::TallBatch tall =
          kernels::TallBatch::of(arguments_.packed_dtype, std::ssize(batch), batch[0].rows,
                                 batch[0].columns, job_.group.transposed);
      if (!job_.take_directions &&
          backend_.hadamard_step(blocks_, arguments_, tall, keys, row_norm.eps(), workspace_))
        continue;
      const at::Tensor packed = look_ahead(batch, state_dtype_);
      tall.data = packed.mutable_data_ptr();
      if (!backend_.normalize_hadamard_rows(tall, keys, row_norm.eps(), workspace_)) {
        direct_in_place(batch, packed);
      }
      apply(batch, packed);
    }
  }

  /// Any potential: only the passes around it are fused.
  void packed_steps() {
    for (const std::span<const Piece> batch : batches(job_.pieces, 2)) {
      begin(batch);
      const at::Tensor packed = look_ahead(batch, state_dtype_);
      direct_in_place(batch, packed);
      apply(batch, packed);
    }
  }

  Job& job_;
  const kernels::Backend& backend_;
  at::ScalarType state_dtype_;
  at::Device device_;
  kernels::PassArguments arguments_{};
  std::vector<kernels::Block> blocks_;
  linalg::Scratch packed_{device_};
  linalg::Scratch workspace_{device_};
  linalg::Scratch clips_{device_};
  linalg::Scratch norms_{device_};
};

}  // namespace

void run_fused(Job job, const kernels::Backend& backend) { FusedStep(job, backend).run(); }

void run_fused_pass(Job job, const kernels::Backend& backend, Pass pass, const at::Tensor& values) {
  FusedStep(job, backend).run(pass, values);
}

}  // namespace rankone::engine
