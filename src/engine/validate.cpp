#include "engine/validate.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <numeric>

#include "engine/distributed/step.h"
#include "engine/pieces.h"
#include "linalg/backend.h"
#include "linalg/checks.h"
#include "linalg/plain_math.h"

namespace rankone::engine {
namespace {

void check_shape(const Weight& slot, const Group& group) {
  const at::IntArrayRef sizes = whole_sizes(slot);
  const bool needs_matrices = !std::ranges::all_of(group.rules, is_elementwise);
  TORCH_CHECK_VALUE(sizes.size() != 3 || group.layout != Layout::Unset || !needs_matrices,
                    slot.name, " has shape ", sizes,
                    ", so its group needs layout='flatten' (a convolution) or layout='stack' "
                    "(separate matrices), or rule='adamw'");
  const auto [count, rows, columns] = stacking_of(sizes, group.layout);
  const int64_t outputs = group.transposed ? columns : rows;
  const int64_t inputs = group.transposed ? rows : columns;
  const int64_t total = std::reduce(group.split.begin(), group.split.end());
  TORCH_CHECK_VALUE(group.split.empty() || total == outputs, "split ", at::IntArrayRef(group.split),
                    " adds up to ", total, ", but ", slot.name, " of shape ", sizes, " has ",
                    outputs, " outputs");

  for (size_t part = 0; part < std::max<size_t>(1, group.split.size()); ++part) {
    const Rule& rule = group.rules[group.rules.size() > 1 ? part : 0];
    try {
      if (rule.potential) {
        rule.potential->check_size(group.split.empty() ? outputs : group.split[part], inputs);
      }
    } catch (const c10::ValueError& error) {
      TORCH_CHECK_VALUE(false, slot.name, " of shape ", sizes, ": ", error.msg());
    }
  }
}

void check_writable(const at::Tensor& tensor, std::string_view what, const Weight& slot) {
  TORCH_CHECK_VALUE(at::has_internal_overlap(tensor) != at::MemOverlap::Yes, what, slot.name,
                    " must own its elements, but is expanded, with strides ", tensor.strides());
  TORCH_CHECK_VALUE(!tensor.is_inference(), what, slot.name,
                    " was made under inference mode, so it cannot be updated");
}

void check_state(const at::Tensor& state, std::string_view what, const Weight& slot,
                 at::IntArrayRef sizes, at::ScalarType dtype) {
  TORCH_CHECK_VALUE(state.defined(), what, slot.name, " is missing from its state");
  TORCH_CHECK_VALUE(state.sizes() == sizes && state.scalar_type() == dtype &&
                        state.device() == slot.param.device() && state.layout() == at::kStrided &&
                        !state.key_set().has(c10::DispatchKey::Python),
                    what, slot.name, " must be a dense ", dtype, " tensor of shape ", sizes, " on ",
                    slot.param.device(), ", but is ", state.toString(), " of shape ", state.sizes(),
                    " on ", state.device());
  check_writable(state, what, slot);
}

void check_slot(const Weight& slot, const Group& group) {
  const at::Tensor& weight = slot.param;
  linalg::check_supported(weight, "", slot.name);
  check_writable(weight, "", slot);
  check_shape(slot, group);
  if (slot.sharding) distributed::check_sharding(slot, group);
  if (!slot.step.defined() && !slot.momentum.defined() && !slot.second_moment.defined()) return;
  check_state(slot.step, "the step count of ", slot, {}, at::kLong);
  check_state(slot.momentum, "the momentum of ", slot, weight.sizes(), state_dtype(weight));
  if (uses_adam(group)) {
    check_state(slot.second_moment, "the second moment of ", slot, weight.sizes(),
                state_dtype(weight));
  }
}

void check_rules(const Group& group) {
  TORCH_CHECK_VALUE(
      group.rules.size() == 1 || (!group.rules.empty() && group.rules.size() == group.split.size()),
      "rule must be one name, or one for each part of split, but got ", group.rules.size(),
      " names for split ", at::IntArrayRef(group.split));
  TORCH_CHECK_VALUE(std::ranges::all_of(group.split, [](int64_t size) { return size > 0; }),
                    "split must hold positive sizes, but got ", at::IntArrayRef(group.split));
}

}  // namespace

at::ScalarType state_dtype(const at::Tensor& weight) {
  return linalg::math_dtype(weight.scalar_type());
}

bool uses_adam(const Group& group) { return std::ranges::any_of(group.rules, &Rule::is_adam); }

const kernels::Backend* backend_of(const Group& group, at::Device device) {
  // The CUDA kernels are opt-in, since they have been tested only on a CPU.
  if (!group.fused.value_or(device.is_cpu())) return nullptr;
  if (group.backend != nullptr) return group.backend;
  const c10::DeviceGuard guard(device);
  return linalg::backend_for(device);
}

void check_group(const Group& given) {
  Group group = given;
  bind_state(group);
  check_rules(group);
  for (const Weight& slot : group.weights) {
    // A frozen weight may be anything, such as the integers of a quantized model.
    if (slot.param.requires_grad() || slot.step.defined()) {
      check_slot(slot, group);
    }
  }
}

void check_step(const Group& group) {
  check_rules(group);
  std::optional<at::Device> checked_device;
  for (const Weight& slot : group.weights) {
    if (!slot.grad.defined()) continue;
    check_slot(slot, group);
    linalg::check_supported(slot.grad, "the gradient of ", slot.name);
    const at::Device device = slot.param.device();
    TORCH_CHECK_VALUE(slot.grad.sizes() == slot.param.sizes() && slot.grad.device() == device,
                      "the gradient of ", slot.name, " must have shape ", slot.param.sizes(),
                      " on ", device, ", but has shape ", slot.grad.sizes(), " on ",
                      slot.grad.device());
    if (group.fused == true && device != checked_device) {
      TORCH_CHECK_VALUE(backend_of(group, device) != nullptr, "fused=True, but ", slot.name,
                        " is on ", device,
                        ", for which this build of rankone has no kernels; pass fused=None");
      checked_device = device;
    }
  }
}

}  // namespace rankone::engine
