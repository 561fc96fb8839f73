#include "engine/distributed/checks.h"

#include <utility>

#include "engine/distributed/agreement.h"
#include "engine/distributed/shared.h"
#include "engine/distributed/step.h"
#include "engine/validate.h"

namespace rankone::engine::distributed {
namespace {

bool may_communicate(const Weight& weight, const Group& group) {
  if (!is_shared(weight, group) || !weight.param.is_floating_point()) return false;
  for (size_t rule = 0; rule < group.rules.size(); ++rule) {
    if (std::ranges::any_of(shared_matrices({&weight}, group, rule), &SharedMatrix::communicates))
      return true;
  }
  return false;
}

/// The process groups that a step could use, whichever gradients it has.
std::vector<Collectives*> groups_to_check(std::span<const Group> groups) {
  std::vector<Collectives*> found;
  for (const Group& group : groups) {
    for (const Weight& weight : group.weights) {
      if (!weight.sharding) continue;
      Collectives* ranks = weight.sharding->ranks.get();
      ranks->counts = {};
      if (std::ranges::find(found, ranks) == found.end() && may_communicate(weight, group)) {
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
    for (const Weight& weight : group.weights) {
      if (!weight.sharding || weight.sharding->ranks.get() != &ranks) continue;
      facts.push_back((weight.grad.defined() ? "a gradient for " : "no gradient for ") +
                      weight.name);
    }
  }
  return facts;
}

void check_sharding(const Weight& weight, const Group& group) {
  if (!weight.is_shard()) return;
  const Sharding& sharding = *weight.sharding;
  std::vector<int64_t> expected;
  for (const Range& range : sharding.boxes.at(sharding.ranks->rank())) {
    expected.push_back(range.count);
  }
  TORCH_CHECK_VALUE(weight.param.sizes() == expected, "by its placements, this rank's shard of ",
                    weight.name, " must have shape ", at::IntArrayRef(expected),
                    ", but it has shape ", weight.param.sizes());
  // Only past two dimensions can a shard fail to be a rectangle.
  for (size_t rule = 0; rule < group.rules.size() && sharding.sizes.size() > 2; ++rule) {
    shared_matrices({&weight}, group, rule);
  }
}

}  // namespace

void check_group(const Group& group) {
  engine::check_group(group);
  for (const Weight& weight : group.weights) {
    if (may_be_trained(weight)) check_sharding(weight, group);
  }
}

void check_step_together(std::span<const Group> groups, bool overflowed,
                         std::exception_ptr failure) {
  std::string outlook = overflowed ? "gradients that overflowed" : "a step to take";
  const auto attempt = [&](const auto& check) {
    try {
      check();
    } catch (const std::exception& error) {
      if (failure) return;
      failure = std::current_exception();
      const auto* ours = dynamic_cast<const c10::Error*>(&error);
      outlook = "an error (" + (ours != nullptr ? ours->msg() : error.what()) + ")";
    }
  };
  attempt([&] {
    if (failure) std::rethrow_exception(std::exchange(failure, nullptr));
    for (const Group& group : groups) {
      check_step(group);
      for (const Weight& weight : group.weights) {
        if (weight.grad.defined()) check_sharding(weight, group);
      }
    }
  });
  std::vector<Collectives*> to_check;
  attempt([&] { to_check = groups_to_check(groups); });
  for (Collectives* ranks : to_check) {
    attempt([&] { check_agreement_in_step(*ranks, at::kCPU, facts_of(groups, *ranks, outlook)); });
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace rankone::engine::distributed
