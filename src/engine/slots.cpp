#include "engine/slots.h"

#include <ATen/ops/_foreach_add.h>

#include <algorithm>

namespace rankone::engine {
namespace {

constexpr std::array kWrittenArrays{&Weight::param, &Weight::momentum, &Weight::second_moment};

bool is_plain(const at::Tensor& tensor) {
  return !tensor.defined() || (tensor.is_contiguous() && !tensor.is_neg());
}

bool has_plain_grad_dtype(const Weight& slot) {
  return slot.grad.dtype() == slot.param.dtype() || slot.grad.dtype() == slot.momentum.dtype();
}

at::Tensor scalar_on(const at::Tensor& scalar, at::Device device, at::ScalarType dtype) {
  return scalar.defined() ? scalar.to(device, dtype, !device.is_cpu()).squeeze() : scalar;
}

}  // namespace

bool needs_staging(const Weight& slot) {
  return !is_plain(slot.grad) || !has_plain_grad_dtype(slot) ||
         !std::ranges::all_of(kWrittenArrays, [&](auto array) { return is_plain(slot.*array); });
}

Weight staged(Weight slot) {
  if (!has_plain_grad_dtype(slot)) slot.grad = slot.grad.to(slot.momentum.scalar_type());
  for (at::Tensor* tensor : {&slot.param, &slot.grad, &slot.momentum, &slot.second_moment}) {
    if (!is_plain(*tensor)) *tensor = tensor->clone(at::MemoryFormat::Contiguous);
  }
  return slot;
}

void unstage(const Weight& copy, const Weight& original) {
  for (const auto array : kWrittenArrays) {
    if (!is_plain(original.*array)) (original.*array).copy_(copy.*array);
  }
}

std::tuple<at::Device, at::ScalarType, at::ScalarType> kind_of(const Weight* slot) {
  return {slot->param.device(), slot->param.scalar_type(), slot->grad.scalar_type()};
}

void for_each_kind(std::vector<const Weight*> slots,
                   c10::function_ref<void(std::span<const Weight* const>)> visit) {
  for (auto begin = slots.begin(); begin != slots.end();) {
    const auto end = std::stable_partition(
        begin, slots.end(),
        [wanted = kind_of(*begin)](const Weight* slot) { return kind_of(slot) == wanted; });
    visit({begin, end});
    begin = end;
  }
}

LossScale loss_scale_on(const LossScale& given, at::Device device) {
  return {scalar_on(given.scale, device, at::kFloat),
          scalar_on(given.found_inf, device, at::kFloat)};
}

Job job_for(const Weight& slot, const Group& group, const Rule& rule, const LossScale& loss_scale) {
  const at::Device device = slot.param.device();
  return {.group = group,
          .rule = rule,
          .device_lr = scalar_on(group.device_lr, device, slot.momentum.scalar_type()),
          .loss_scale = loss_scale_on(loss_scale, device)};
}

void count_step(std::span<const Weight* const> slots, const LossScale& loss_scale) {
  std::vector<at::Tensor> steps;
  for (const Weight* slot : slots) {
    steps.push_back(slot->step);
    // The kernels write through raw pointers, which autograd cannot see.
    for (const auto array : kWrittenArrays) {
      if ((slot->*array).defined()) (slot->*array).unsafeGetTensorImpl()->bump_version();
    }
  }
  if (loss_scale.found_inf.defined()) {
    const at::Tensor found = scalar_on(loss_scale.found_inf, steps.front().device(), at::kFloat);
    at::_foreach_add_(steps, found.eq(0).to(at::kLong));
  } else {
    at::_foreach_add_(steps, 1);
  }
}

}  // namespace rankone::engine
