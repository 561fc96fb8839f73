#include "engine/distributed/copies.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "engine/distributed/shared.h"

namespace rankone::engine::distributed {
namespace {

constexpr int64_t kSamples = 30;
/// Copies may differ by rounding, as after clipping in half precision on unlike devices.
constexpr double kTolerance = 0.02;

/// The extremes, and entries at even distances, over again if there are few.
at::Tensor sketch_of(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.flatten();
  const int64_t stride = std::max<int64_t>(1, flat.numel() / kSamples) | 1;
  const at::Tensor samples = flat.slice(0, 0, flat.numel(), stride);
  const at::Tensor enough = samples.repeat({kernels::ceil_div(kSamples, samples.numel())});
  return at::cat({flat.min().view(1), flat.max().view(1), enough.narrow(0, 0, kSamples)})
      .to(at::kFloat)
      .cpu();
}

void compare_on(Collectives& ranks, const std::vector<const Weight*>& weights) {
  const auto keep_counts = c10::make_scope_exit([&, last = ranks.counts] { ranks.counts = last; });
  const at::Device device =
      ranks.takes_cpu_tensors() ? at::Device(at::kCPU) : weights.front()->param.device();
  const c10::DeviceGuard guard(device);
  std::vector<at::Tensor> sketches;
  for (const Weight* weight : weights) {
    sketches.push_back(sketch_of(weight->param));
    sketches.push_back(sketch_of(weight->grad));
  }
  const at::Tensor mine = at::stack(sketches);
  const at::Tensor all =
      ranks.all_gather(mine.flatten().to(device)).cpu().view({-1, mine.size(0), mine.size(1)});
  // A NaN passes, and shows in the step as it would in one process.
  const at::Tensor differing =
      all.sub(all[0]).abs_().amax(2).gt(all.abs().amax({0, 2}).mul_(kTolerance)).t().nonzero();
  if (differing.numel() > 0) {
    const auto position = differing[0][0].item<int64_t>();
    TORCH_CHECK_VALUE(false, position % 2 == 1 ? "the gradient of " : "",
                      weights[position / 2]->name, " differs between rank 0 and rank ",
                      differing[0][1].item<int64_t>(),
                      ", but the process group declares it the same on all ranks. Average the "
                      "gradients before the step, and give weights that are a rank's own, such as "
                      "its experts, an optimizer without process_group.");
  }
  for (const Weight* weight : weights) ranks.compared.insert(weight->index);
}

}  // namespace

void compare_copies(std::span<const Group> groups) {
  std::vector<const Weight*> unseen;
  for (const Group& group : groups) {
    for (const Weight& weight : group.weights) {
      if (weight.grad.defined() && !weight.is_shard() && is_shared(weight, group) &&
          weight.param.numel() > 0 && !weight.param.is_meta() &&
          !weight.sharding->ranks->compared.contains(weight.index)) {
        unseen.push_back(&weight);
      }
    }
  }
  while (!unseen.empty()) {
    Collectives& ranks = *unseen.front()->sharding->ranks;
    const auto others = std::stable_partition(unseen.begin(), unseen.end(), [&](const Weight* w) {
      return w->sharding->ranks.get() == &ranks;
    });
    compare_on(ranks, {unseen.begin(), others});
    unseen.erase(unseen.begin(), others);
  }
}

}  // namespace rankone::engine::distributed
