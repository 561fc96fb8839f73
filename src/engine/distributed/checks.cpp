#include <exception>

#include "engine/distributed/agreement.h"
#include "engine/distributed/matrices.h"
#include "engine/distributed/step.h"
#include "engine/validate.h"

namespace rankone::engine::distributed {
namespace {

bool may_communicate(const Weight& slot, const Group& group) {
  if (!is_shared(slot, group) || !slot.param.is_floating_point()) return false;
  for (size_t rule = 0; rule < group.rules.size(); ++rule) {
    if (std::ranges::any_of(matrices_of(slot, group, rule), &Matrix::communicates)) return true;
  }
  return false;
}

/// The process groups that a step could use, whichever gradients it has.
std::vector<Collectives*> groups_to_check(std::span<const Group> groups) {
  std::vector<Collectives*> found;
  for (const Group& group : groups) {
    for (const Weight& slot : group.weights) {
      if (!slot.sharding) continue;
      Collectives* ranks = slot.sharding->ranks.get();
      ranks->counts = {};
      if (std::ranges::find(found, ranks) == found.end() && may_communicate(slot, group)) {
        found.push_back(ranks);
      }
    }
  }
  std::erase_if(found, [](const Collectives* ranks) { return !ranks->takes_cpu_tensors(); });
  return found;
}

std::vector<std::string> facts_of(std::span<const Group> groups, const Collectives& ranks,
                                  std::string outlook) {
  std::vector<std::string> facts{std::move(outlook)};
  for (const Group& group : groups) {
    for (const Weight& slot : group.weights) {
      if (!slot.sharding || slot.sharding->ranks.get() != &ranks) continue;
      facts.push_back((slot.grad.defined() ? "a gradient for " : "no gradient for ") + slot.name);
    }
  }
  return facts;
}

}  // namespace

void check_sharding(const Weight& slot, const Group& group) {
  const Sharding& sharding = *slot.sharding;
  if (sharding.is_replicated()) return;
  std::vector<int64_t> expected;
  for (const Range& range : sharding.boxes.at(sharding.ranks->rank())) {
    expected.push_back(range.count);
  }
  TORCH_CHECK_VALUE(slot.param.sizes() == expected, "by its placements, this rank's shard of ",
                    slot.name, " must have shape ", at::IntArrayRef(expected),
                    ", but it has shape ", slot.param.sizes());
  // Only past two dimensions can a shard fail to be a rectangle.
  for (size_t rule = 0; rule < group.rules.size() && sharding.sizes.size() > 2; ++rule) {
    matrices_of(slot, group, rule);
  }
}

void check_step_together(std::span<const Group> groups, bool overflowed) {
  std::exception_ptr failure;
  std::string outlook = overflowed ? "gradients that overflowed" : "a step to take";
  const auto attempt = [&](const auto& check) {
    try {
      check();
    } catch (const c10::Error& error) {
      if (failure) return;
      failure = std::current_exception();
      outlook = "an error (" + error.msg() + ")";
    }
  };
  for (const Group& group : groups) attempt([&] { check_step(group); });
  std::vector<Collectives*> to_check;
  attempt([&] { to_check = groups_to_check(groups); });
  for (Collectives* ranks : to_check) {
    attempt([&] { check_agreement_in_step(*ranks, at::kCPU, facts_of(groups, *ranks, outlook)); });
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace rankone::engine::distributed
