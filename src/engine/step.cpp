#include "engine/step.h"

#include <algorithm>

#include "engine/aliasing.h"
#include "engine/directions.h"
#include "engine/state.h"

namespace rankone::engine {
namespace {

/// Weights that the kernels cannot take as they are step through copies, this many bytes at a time.
constexpr int64_t kCopiedBytesAtOnce = int64_t{16} << 20;

}  // namespace

bool may_throw(const Rule& rule) {
  if (rule.is_adam()) return false;
  const Traits traits = rule.potential->traits();
  return traits.form == Traits::Form::General && !traits.never_throws;
}

Step::Step(std::span<Group> groups, const LossScale& loss_scale,
           bool (*is_left_out)(const Weight&, const Group&))
    : loss_scale_(loss_scale), aliased_(separate_aliases(groups)) {
  for (Group& group : groups) {
    for (Weight& weight : group.weights) {
      if (!weight.grad.defined()) continue;
      if (weight.state.empty()) weight.state = new_state(group, weight);
      if (!is_left_out(weight, group)) weights_.emplace_back(&group, &weight);
    }
  }
  // The answers are kept in memory. Once that would pass the cap, weights wait for their turn.
  Plan asked(loss_scale);
  int64_t room = kScratchCapBytes;
  for (const auto& [group, weight] : weights_) {
    const int64_t bytes = weight->param.numel() * bytes_of(math_dtype(*weight));
    if (bytes > room || std::ranges::none_of(group->rules, may_throw)) continue;
    room -= bytes;
    asked.add(*group, *weight);
  }
  for (Job& job : asked.jobs()) {
    if (may_throw(job.rule)) ask_ahead(job, answers_);
  }
}

void Step::run() {
  for (auto next = weights_.begin(); next != weights_.end();) {
    Plan plan(loss_scale_, &answers_);
    do {
      plan.add(*next->first, *next->second);
      ++next;
    } while (next != weights_.end() && plan.copied_bytes() < kCopiedBytesAtOnce &&
             !aliased_.contains(next->second));
    plan.run();
    plan.finish();
  }
}

}  // namespace rankone::engine
