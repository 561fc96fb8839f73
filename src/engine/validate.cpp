#include "engine/validate.h"

#include <rankone/build_info.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "engine/aliasing.h"
#include "engine/matrices.h"
#include "engine/state.h"
#include "linalg/backend.h"
#include "linalg/checks.h"
#include "linalg/newton_schulz.h"

namespace rankone::engine {
namespace {

void check_shape(const Weight& weight, const Group& group) {
  const at::IntArrayRef sizes = weight.whole_sizes();
  const bool needs_matrices = !std::ranges::all_of(group.rules, &Rule::is_entrywise);
  TORCH_CHECK_VALUE(sizes.size() != 3 || group.layout != Layout::Unset || !needs_matrices,
                    weight.name, " has shape ", sizes,
                    ", so its group needs layout='flatten' (a convolution) or layout='stack' "
                    "(separate matrices), or rule='adamw'");
  const auto [count, rows, columns] = stacking_of(sizes, group.layout);
  const int64_t outputs = group.transposed ? columns : rows;
  const int64_t inputs = group.transposed ? rows : columns;
  int64_t total = 0;
  for (const int64_t size : group.split) {
    TORCH_CHECK_VALUE(size <= std::numeric_limits<int64_t>::max() - total, "split ",
                      at::IntArrayRef(group.split), " adds up to more than any tensor holds");
    total += size;
  }
  TORCH_CHECK_VALUE(group.split.empty() || total == outputs, "split ", at::IntArrayRef(group.split),
                    " adds up to ", total, ", but ", weight.name, " of shape ", sizes, " has ",
                    outputs, " outputs");

  for (size_t part = 0; part < std::max<size_t>(1, group.split.size()); ++part) {
    const Rule& rule = group.rules[group.rules.size() > 1 ? part : 0];
    try {
      if (rule.potential) {
        rule.potential->check_size(group.split.empty() ? outputs : group.split[part], inputs);
      }
    } catch (const c10::ValueError& error) {
      TORCH_CHECK_VALUE(false, weight.name, " of shape ", sizes, ": ", error.msg());
    }
  }
}

void check_writable(const at::Tensor& tensor, std::string_view what, const Weight& weight) {
  TORCH_CHECK_VALUE(!may_overlap_itself(tensor) && !tensor._is_zerotensor(), what, weight.name,
                    " must own its elements, but is expanded, with strides ", tensor.strides());
  TORCH_CHECK_VALUE(!tensor.is_inference(), what, weight.name,
                    " was made under inference mode, so it cannot be updated");
}

/// Empty for state that goes by its own name.
std::string_view in_words(const std::string& key, const Group& group) {
  if (key == group.momentum_name) return "the momentum of ";
  if (key == kSecondMoment) return "the second moment of ";
  return key == "step" ? "the step count of " : "";
}

void check_state(const StateEntry& entry, const Weight& weight, const Group& group) {
  // This runs for each tensor at each step, so the usual names allocate nothing.
  const std::string_view usual = in_words(entry.name, group);
  const std::string other = usual.empty() ? "the " + entry.name + " of " : "";
  const std::string_view what = usual.empty() ? other : usual;
  const auto found = weight.state.find(entry.name);
  TORCH_CHECK_VALUE(found != weight.state.end() && found->second.defined(), what, weight.name,
                    " is missing from its state");
  const at::Tensor& state = found->second;
  const at::IntArrayRef sizes = entry.sizes;
  TORCH_CHECK_VALUE(state.sizes() == sizes && state.scalar_type() == entry.dtype &&
                        state.device() == weight.param.device() && state.layout() == at::kStrided &&
                        !state.key_set().has(c10::DispatchKey::Python),
                    what, weight.name, " must be a dense ", entry.dtype, " tensor of shape ", sizes,
                    " on ", weight.param.device(), ", but is ", state.toString(), " of shape ",
                    state.sizes(), " on ", state.device());
  linalg::check_storage(state, what, weight.name);
  check_writable(state, what, weight);
}

void check_weight(const Weight& weight, const Group& group) {
  linalg::check_supported(weight.param, "", weight.name);
  check_writable(weight.param, "", weight);
  check_shape(weight, group);
  for (const StateEntry& entry : declare_state(group, weight)) {
    if (!weight.state.empty()) check_state(entry, weight, group);
  }
}

/// Throws if the group's settings cannot be met on this weight's device.
void check_device(const Weight& weight, const Group& group) {
  const at::Device device = weight.param.device();
  if (group.fused == true && linalg::chosen_backend(device, true) == nullptr) {
    const std::string cause = device.is_cuda() ? build_info().why_no_cuda : "";
    TORCH_CHECK_VALUE(false, "fused=True, but ", weight.name, " is on ", device,
                      ", for which this build of rankone has no kernels",
                      cause.empty() ? "" : " (" + cause + ")", "; pass fused=None");
  }
  for (const Rule& rule : group.rules) {
    if (rule.potential)
      linalg::iteration_dtype(rule.potential->traits().newton_schulz, weight.param);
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

bool may_be_trained(const Weight& weight) {
  // A DTensor's shard does not say whether the whole needs a gradient.
  const bool is_unknown =
      weight.is_shard() && weight.param.is_floating_point() && weight.param.element_size() > 1;
  return weight.param.requires_grad() || !weight.state.empty() || is_unknown;
}

void check_group(const Group& group) {
  check_rules(group);
  for (const Weight& weight : group.weights) {
    if (may_be_trained(weight)) check_weight(weight, group);
  }
}

void check_step(const Group& group) {
  check_rules(group);
  std::optional<at::Device> checked_device;
  for (const Weight& weight : group.weights) {
    if (!weight.grad.defined()) continue;
    check_weight(weight, group);
    linalg::check_supported(weight.grad, "the gradient of ", weight.name);
    const at::Device device = weight.param.device();
    TORCH_CHECK_VALUE(weight.grad.sizes() == weight.param.sizes() && weight.grad.device() == device,
                      "the gradient of ", weight.name, " must have shape ", weight.param.sizes(),
                      " on ", device, ", but has shape ", weight.grad.sizes(), " on ",
                      weight.grad.device());
    if (std::exchange(checked_device, device) != device) check_device(weight, group);
  }
}

}  // namespace rankone::engine
