#include "engine/distributed/checks.h"

#include <sstream>
#include <utility>

#include "engine/distributed/agreement.h"
#include "engine/distributed/shared.h"
#include "engine/distributed/step.h"
#include "engine/step.h"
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

struct Link {
  Collectives* ranks;
  at::Device device = at::kCPU;  ///< For a process group that takes no CPU tensors.
  bool may_fail_midway = false;
};

std::vector<Link> links_of(std::span<const Group> groups) {
  std::vector<Link> links;
  for (const Group& group : groups) {
    for (const Weight& weight : group.weights) {
      if (!weight.sharding) continue;
      Collectives* ranks = weight.sharding->ranks.get();
      auto link = std::ranges::find(links, ranks, &Link::ranks);
      if (link == links.end()) link = links.insert(link, {ranks});
      if (!weight.param.is_cpu()) link->device = weight.param.device();
      link->may_fail_midway |= std::ranges::any_of(group.rules, may_throw);
    }
  }
  return links;
}

std::vector<std::string> facts_of(std::span<const Group> groups, const Collectives& ranks,
                                  std::string outlook) {
  std::vector<std::string> facts{std::move(outlook)};
  std::vector<std::string> gradients;
  bool communicates = false;
  for (const Group& group : groups) {
    const size_t earlier = gradients.size();
    for (const Weight& weight : group.weights) {
      if (!weight.sharding || weight.sharding->ranks.get() != &ranks) continue;
      gradients.push_back((weight.grad.defined() ? "a gradient for " : "no gradient for ") +
                          weight.name);
      try {
        communicates = communicates || may_communicate(weight, group);
      } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a frozen weight may be odd.
      }
    }
    if (gradients.size() == earlier) continue;
    std::istringstream settings(group.description);
    for (std::string line; std::getline(settings, line);) facts.push_back(line);
  }
  if (communicates) facts.insert(facts.end(), gradients.begin(), gradients.end());
  return facts;
}

/// Tells every process group of a failure, or else of what `facts` gives, and throws on either.
template <class Facts>
void tell_or_compare(std::span<const Link> links, FirstError& failure, const Facts& facts) {
  for (const Link& link : links) {
    failure.attempt([&] {
      check_agreement_in_step(
          *link.ranks, link.device,
          failure.error ? std::vector{describe_error(failure.error)} : facts(*link.ranks));
    });
  }
  if (failure.error) std::rethrow_exception(failure.error);
}

void check_backend(const Weight& weight, const Group& group) {
  TORCH_CHECK_VALUE(!weight.sharding || !weight.param.is_cpu() ||
                        weight.sharding->ranks->takes_cpu_tensors() ||
                        !may_communicate(weight, group),
                    weight.name, " is on the CPU", kNeedsCpuBackend);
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
  for (size_t rule = 0; rule < group.rules.size() && expected.size() > 2; ++rule) {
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
                         const std::exception_ptr& refusal, c10::function_ref<void()> prepare) {
  const std::vector<Link> links = links_of(groups);
  for (const Link& link : links) link.ranks->counts = {};
  FirstError failure(/*is_kept=*/true);
  failure.attempt([&] {
    if (refusal) std::rethrow_exception(refusal);
    for (const Group& group : groups) {
      check_step(group);
      for (const Weight& weight : group.weights) {
        if (!weight.grad.defined()) continue;
        check_sharding(weight, group);
        check_backend(weight, group);
      }
    }
    prepare();
  });
  tell_or_compare(links, failure, [&](const Collectives& ranks) {
    return facts_of(groups, ranks, overflowed ? "gradients that overflowed" : "a step to take");
  });
}

bool may_fail_midway(std::span<const Group> groups) {
  return std::ranges::any_of(links_of(groups), &Link::may_fail_midway);
}

void raise_together(std::span<const Group> groups, FirstError& failure) {
  std::vector<Link> links = links_of(groups);
  std::erase_if(links, [](const Link& link) { return !link.may_fail_midway; });
  tell_or_compare(links, failure,
                  [](const Collectives&) { return std::vector<std::string>{"no error"}; });
}

}  // namespace rankone::engine::distributed
