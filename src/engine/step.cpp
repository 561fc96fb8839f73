#include "engine/step.h"

#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <deque>

#include "engine/distributed/step.h"
#include "engine/paths.h"
#include "engine/reading.h"
#include "engine/slots.h"
#include "engine/state.h"
#include "engine/validate.h"
#include "linalg/plain_math.h"

namespace rankone::engine {
namespace {

/// Weights that are not contiguous step through contiguous copies, this many bytes at a time.
constexpr size_t kStagedBytesAtOnce = size_t{16} << 20;

void step_contiguous(const Group& group, std::vector<const Weight*> slots, const LossScale& scale) {
  for_each_kind(std::move(slots), [&](std::span<const Weight* const> alike) {
    for (size_t rule = 0; rule < group.rules.size(); ++rule) {
      Job job = job_for(*alike.front(), group, group.rules[rule], scale);
      for (const Weight* slot : alike) append_pieces(*slot, group, rule, job.pieces);
      if (!job.pieces.empty()) run_job(std::move(job));
    }
    count_step(alike, scale);
  });
}

void step_staged(const Group& group, std::span<const Weight* const> slots, const LossScale& scale) {
  while (!slots.empty()) {
    std::deque<Weight> copies;
    std::vector<const Weight*> pointers;
    for (size_t bytes = 0; copies.size() < slots.size() && bytes < kStagedBytesAtOnce;) {
      pointers.push_back(&copies.emplace_back(staged(*slots[copies.size()])));
      bytes += copies.back().momentum.nbytes();
    }
    step_contiguous(group, std::move(pointers), scale);
    for (size_t i = 0; i < copies.size(); ++i) unstage(copies[i], *slots[i]);
    slots = slots.subspan(copies.size());
  }
}

void step_alone(const Group& group, const LossScale& scale) {
  std::vector<const Weight*> contiguous;
  std::vector<const Weight*> others;
  for (const Weight& slot : group.weights) {
    if (!slot.grad.defined() || distributed::is_shared(slot, group)) continue;
    (needs_staging(slot) ? others : contiguous).push_back(&slot);
  }
  step_contiguous(group, std::move(contiguous), scale);
  step_staged(group, others, scale);
}

}  // namespace

void bind_state(Group& group) {
  for (Weight& weight : group.weights) {
    const auto find = [&](const std::string& key) {
      return weight.state.contains(key) ? weight.state[key] : at::Tensor();
    };
    weight.step = find("step");
    weight.momentum = find(group.momentum_name);
    weight.second_moment = find("exp_avg_sq");
  }
}

void distributed::check_group(const Group& group) { engine::check_group(group); }

void distributed::step(std::span<Group> groups, const LossScale& loss_scale,
                       const std::exception_ptr& refusal) {
  if (refusal) std::rethrow_exception(refusal);
  engine::step(groups, loss_scale);
}

void step(std::span<Group> groups, const LossScale& loss_scale) {
  for (Group& group : groups) bind_state(group);
  // State made under inference mode could never be updated outside it.
  const c10::InferenceMode inference(false);
  const linalg::PlainMathGuard guard;
  const at::Tensor& found_inf = loss_scale.found_inf;
  const bool overflowed =
      found_inf.defined() && found_inf.is_cpu() && found_inf.item<double>() != 0;
  distributed::check_step_together(groups, overflowed);
  if (overflowed) return;

  // Running out of memory here still leaves every weight as it was.
  for (Group& group : groups) {
    for (Weight& slot : group.weights) {
      if (slot.grad.defined() && !slot.step.defined()) slot.state = new_state(group, slot);
    }
    bind_state(group);
  }
  std::vector<Group> asked_ahead = with_directions_ahead(groups, loss_scale);
  if (!asked_ahead.empty()) groups = asked_ahead;
  distributed::step_shared(groups, loss_scale, [&] {
    for (const Group& group : groups) step_alone(group, loss_scale);
  });
}

}  // namespace rankone::engine
