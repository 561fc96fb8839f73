#include "engine/state.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "engine/plan.h"

namespace rankone::engine {

bool uses_adam(const Group& group) { return std::ranges::any_of(group.rules, &Rule::is_adam); }

std::vector<StateEntry> declare_state(const Group& group, const Weight& weight) {
  const at::ScalarType dtype = math_dtype(weight);
  std::vector<StateEntry> entries{{"step", {}, at::kLong},
                                  {group.momentum_name, weight.param.sizes().vec(), dtype, true}};
  if (uses_adam(group)) entries.push_back({kSecondMoment, weight.param.sizes().vec(), dtype, true});
  return entries;
}

State new_state(const Group& group, const Weight& weight) {
  State state;
  for (const StateEntry& entry : declare_state(group, weight)) {
    state[entry.name] = at::zeros(entry.sizes, weight.param.options().dtype(entry.dtype));
  }
  return state;
}

State load_state(const Group& group, const Weight& weight, const State& saved) {
  State state = new_state(group, weight);
  for (const auto& [name, tensor] : state) {
    const auto found = saved.find(name);
    TORCH_CHECK_VALUE(found != saved.end(), "the checkpoint's state of ", weight.name, " lacks ",
                      name);
    const at::Tensor& value = found->second;
    if (name == "step") {
      const double count = value.numel() == 1 ? value.item<double>() : -1;
      TORCH_CHECK_VALUE(count >= 0 && count < 0x1p62, "the checkpoint's step of ", weight.name,
                        " must be a count, but is ", value);
      tensor.copy_(value.detach().reshape({}));
      continue;
    }
    TORCH_CHECK_VALUE(value.sizes() == tensor.sizes(), weight.name, " has shape ",
                      weight.param.sizes(), ", but the checkpoint's ", name, " has shape ",
                      value.sizes());
    tensor.copy_(value.detach());
  }
  return state;
}

}  // namespace rankone::engine
