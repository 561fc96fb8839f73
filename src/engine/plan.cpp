#include "engine/plan.h"

#include <ATen/ops/_foreach_add.h>

#include <algorithm>

#include "engine/path.h"
#include "engine/state.h"
#include "linalg/plain_math.h"

namespace rankone::engine {
namespace {

at::Tensor scalar_on(const at::Tensor& scalar, at::Device device, at::ScalarType dtype) {
  return scalar.defined() ? scalar.to(device, dtype, !device.is_cpu()).squeeze() : scalar;
}

auto kind_of(const Arrays& arrays) {
  const auto grad = arrays.grad.defined() ? arrays.grad.dtype() : arrays.param.dtype();
  return std::tuple(arrays.param.device(), arrays.param.dtype(), grad, arrays.momentum.dtype());
}

}  // namespace

at::ScalarType math_dtype(const Weight& weight) {
  return linalg::math_dtype(weight.param.scalar_type());
}

const Arrays& Plan::add_arrays(const Group& group, const Weight& weight) {
  const auto plain = [&](const at::Tensor& tensor, at::ScalarType dtype) {
    if (tensor.is_contiguous() && !tensor.is_neg() && tensor.scalar_type() == dtype) return tensor;
    copied_bytes_ += tensor.numel() * bytes_of(dtype);
    return tensor.to(dtype, false, /*copy=*/true, at::MemoryFormat::Contiguous);
  };
  const auto writable = [&](const at::Tensor& tensor) {
    return written_.emplace_back(tensor, plain(tensor, tensor.scalar_type())).second;
  };
  Arrays& arrays =
      arrays_.emplace_back(Arrays{.weight = &weight,
                                  .param = writable(weight.param),
                                  .step = weight.state.at("step"),
                                  .momentum = writable(weight.state.at(group.momentum_name))});
  if (uses_adam(group)) arrays.second_moment = writable(weight.state.at(kSecondMoment));
  if (const at::Tensor& grad = weight.grad; grad.defined()) {
    const bool is_like_weight = grad.dtype() == weight.param.dtype();
    arrays.grad = plain(grad, is_like_weight ? grad.scalar_type() : math_dtype(weight));
  }
  return arrays;
}

Job& Plan::job_for(const Group& group, size_t rule, const Arrays& arrays) {
  const Rule& wanted = group.rules[rule];
  const int64_t index = arrays.weight->index;
  const bool is_answered = answers_ != nullptr && answers_->lower_bound({index, 0}) !=
                                                      answers_->lower_bound({index + 1, 0});
  const Answers* answers = is_answered ? answers_ : nullptr;
  if (!jobs_.empty() && &jobs_.back().group != &group) first_job_of_group_ = jobs_.size();
  for (size_t i = first_job_of_group_; i < jobs_.size(); ++i) {
    Job& job = jobs_[i];
    if (job.rule == wanted && job.answers == answers && kind_of(job.like) == kind_of(arrays))
      return job;
  }
  const at::Device device = arrays.param.device();
  const at::ScalarType dtype = math_dtype(*arrays.weight);
  return jobs_.emplace_back(
      Job{.group = group,
          .rule = wanted,
          .like = arrays,
          .traits = wanted.is_adam() ? Traits() : wanted.potential->traits(),
          .options = at::TensorOptions(dtype).device(device),
          .backend = linalg::chosen_backend(device, group.fused),
          .device_lr = scalar_on(group.device_lr, device, dtype),
          .loss_scale = {scalar_on(loss_scale_.scale, device, at::kFloat),
                         scalar_on(loss_scale_.found_inf, device, at::kFloat)},
          .answers = answers});
}

void Plan::add(const Group& group, const Weight& weight, bool cuts_blocks) {
  const Arrays& arrays = add_arrays(group, weight);
  const Stacking stacking = stacking_of(weight.param.sizes(), group.layout);
  for (size_t rule = 0; rule < group.rules.size(); ++rule) {
    Job& job = job_for(group, rule, arrays);
    const auto more =
        matrices_of(&arrays, group, rule, stacking, cuts_blocks ? job.traits.blocks : 1);
    job.matrices.insert(job.matrices.end(), more.begin(), more.end());
  }
}

void Plan::run() {
  for (Job& job : jobs_) {
    if (!job.matrices.empty()) path_for(job)->step(job.matrices);
  }
}

void Plan::finish() const {
  for (const auto& [original, stepped] : written_) {
    if (!stepped.is_same(original)) original.copy_(stepped);
    // The kernels write through raw pointers, which autograd cannot see.
    original.unsafeGetTensorImpl()->bump_version();
  }
  std::unordered_map<at::Device, std::vector<at::Tensor>> counts;
  for (const Arrays& arrays : arrays_) counts[arrays.step.device()].push_back(arrays.step);
  for (const auto& [device, steps] : counts) {
    if (loss_scale_.found_inf.defined()) {
      at::_foreach_add_(steps,
                        scalar_on(loss_scale_.found_inf, device, at::kFloat).eq(0).to(at::kLong));
    } else {
      at::_foreach_add_(steps, 1);
    }
  }
}

}  // namespace rankone::engine
