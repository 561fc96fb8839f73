#include "engine/step.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <deque>

#include "engine/paths.h"
#include "engine/reading.h"
#include "engine/validate.h"
#include "linalg/plain_math.h"

namespace rankone::engine {
namespace {

/// Weights that are not contiguous step through contiguous copies, this many bytes at a time.
constexpr size_t kStagedBytesAtOnce = size_t{16} << 20;

void create_state(Slot& slot, const Group& group) {
  const at::TensorOptions options = slot.weight.options().dtype(state_dtype(slot.weight));
  slot.step = at::zeros({}, options.dtype(at::kLong));
  slot.momentum = at::zeros(slot.weight.sizes(), options);
  if (uses_adam(group)) slot.second_moment = at::zeros(slot.weight.sizes(), options);
}

constexpr std::array kWrittenArrays{&Slot::weight, &Slot::momentum, &Slot::second_moment};

bool is_plain(const at::Tensor& tensor) {
  return !tensor.defined() || (tensor.is_contiguous() && !tensor.is_neg());
}

bool has_plain_grad_dtype(const Slot& slot) {
  return slot.grad.dtype() == slot.weight.dtype() || slot.grad.dtype() == slot.momentum.dtype();
}

bool needs_staging(const Slot& slot) {
  return !is_plain(slot.grad) || !has_plain_grad_dtype(slot) ||
         !std::ranges::all_of(kWrittenArrays, [&](auto array) { return is_plain(slot.*array); });
}

Slot staged(Slot slot) {
  if (!has_plain_grad_dtype(slot)) slot.grad = slot.grad.to(slot.momentum.scalar_type());
  for (at::Tensor* tensor : {&slot.weight, &slot.grad, &slot.momentum, &slot.second_moment}) {
    if (!is_plain(*tensor)) *tensor = tensor->clone(at::MemoryFormat::Contiguous);
  }
  return slot;
}

at::Tensor scalar_on(const at::Tensor& scalar, at::Device device, at::ScalarType dtype) {
  return scalar.defined() ? scalar.to(device, dtype, !device.is_cpu()).squeeze() : scalar;
}

/// Steps contiguous slots that share a device and dtypes.
void step_alike(const Group& group, std::span<const Slot* const> slots, const LossScale& given) {
  const at::Device device = slots.front()->weight.device();
  const c10::DeviceGuard guard(device);
  const kernels::Backend* backend = backend_of(group, device);
  const LossScale loss_scale = loss_scale_on(given, device);
  const at::Tensor device_lr =
      scalar_on(group.device_lr, device, slots.front()->momentum.scalar_type());

  for (size_t rule = 0; rule < group.rules.size(); ++rule) {
    Job job{group, group.rules[rule], {}, device_lr, loss_scale};
    for (const Slot* slot : slots) append_pieces(*slot, group, rule, job.pieces);
    if (job.pieces.empty()) continue;
    if (backend != nullptr) {
      run_fused(std::move(job), *backend);
    } else {
      run_portable(std::move(job));
    }
  }

  std::vector<at::Tensor> steps;
  for (const Slot* slot : slots) {
    steps.push_back(slot->step);
    // The kernels write through raw pointers, which autograd cannot see.
    for (const auto array : kWrittenArrays) {
      if ((slot->*array).defined()) (slot->*array).unsafeGetTensorImpl()->bump_version();
    }
  }
  if (loss_scale.found_inf.defined()) {
    at::_foreach_add_(steps, loss_scale.found_inf.eq(0).to(at::kLong));
  } else {
    at::_foreach_add_(steps, 1);
  }
}

void step_contiguous(const Group& group, std::vector<const Slot*> slots, const LossScale& scale) {
  const auto kind = [](const Slot* slot) {
    return std::tuple(slot->weight.device(), slot->weight.scalar_type(), slot->grad.scalar_type());
  };
  for (auto begin = slots.begin(); begin != slots.end();) {
    const auto end = std::stable_partition(
        begin, slots.end(),
        [wanted = kind(*begin), kind](auto* slot) { return kind(slot) == wanted; });
    step_alike(group, {begin, end}, scale);
    begin = end;
  }
}

void step_staged(const Group& group, std::span<const Slot* const> slots, const LossScale& scale) {
  while (!slots.empty()) {
    std::deque<Slot> copies;
    std::vector<const Slot*> pointers;
    for (size_t bytes = 0; copies.size() < slots.size() && bytes < kStagedBytesAtOnce;) {
      pointers.push_back(&copies.emplace_back(staged(*slots[copies.size()])));
      bytes += copies.back().momentum.nbytes();
    }
    step_contiguous(group, std::move(pointers), scale);
    for (size_t i = 0; i < copies.size(); ++i) {
      for (const auto array : kWrittenArrays) {
        if (!is_plain(slots[i]->*array)) (slots[i]->*array).copy_(copies[i].*array);
      }
    }
    slots = slots.subspan(copies.size());
  }
}

}  // namespace

LossScale loss_scale_on(const LossScale& given, at::Device device) {
  return {scalar_on(given.scale, device, at::kFloat),
          scalar_on(given.found_inf, device, at::kFloat)};
}

void step(std::span<Group> groups, const LossScale& loss_scale) {
  // State made under inference mode could never be updated outside it.
  const c10::InferenceMode inference(false);
  const linalg::PlainMathGuard guard;
  for (const Group& group : groups) check_step(group);
  const at::Tensor& found_inf = loss_scale.found_inf;
  if (found_inf.defined() && found_inf.is_cpu() && found_inf.item<double>() != 0) return;

  // Running out of memory here still leaves every weight as it was.
  for (Group& group : groups) {
    for (Slot& slot : group.slots) {
      if (slot.grad.defined() && !slot.step.defined()) create_state(slot, group);
    }
  }
  std::vector<Group> asked_ahead = with_directions_ahead(groups, loss_scale);
  if (!asked_ahead.empty()) groups = asked_ahead;
  for (const Group& group : groups) {
    std::vector<const Slot*> contiguous;
    std::vector<const Slot*> others;
    for (const Slot& slot : group.slots) {
      if (slot.grad.defined()) (needs_staging(slot) ? others : contiguous).push_back(&slot);
    }
    step_contiguous(group, std::move(contiguous), loss_scale);
    step_staged(group, others, loss_scale);
  }
}

}  // namespace rankone::engine
