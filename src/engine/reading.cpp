#include "engine/reading.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>
#include <rankone/potentials.h>

#include <algorithm>
#include <map>

#include "engine/distributed/step.h"
#include "engine/paths.h"

namespace rankone::engine {
namespace {

at::Tensor plain(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.resolve_neg().contiguous() : tensor;
}

template <class... Kinds>
bool is_one_of(const Potential* potential) {
  return ((dynamic_cast<const Kinds*>(potential) != nullptr) || ...);
}

bool has_users_potential(const Rule& rule) {
  using namespace potentials;
  return !rule.is_adam() &&
         !is_one_of<Frobenius, L1, Nuclear, SplitNuclear, RowNorm, RotatedL1>(rule.potential.get());
}

bool uses_users_potential(const Group& group) {
  return std::ranges::any_of(group.rules, has_users_potential);
}

/// Stands in for a potential for one step, and repeats the directions that it has given.
class AskedAhead final : public Potential {
 public:
  explicit AskedAhead(std::shared_ptr<const Potential> asked) : asked_(std::move(asked)) {}

  void ask(const Job& job, std::span<const Piece> pieces) {
    const at::Tensor ahead =
        look_ahead_of(job.rule, copies_of(pieces, &Weight::momentum), gradients_of(job, pieces));
    // Cloned, since a potential may hand out one buffer again and again.
    const at::Tensor stored = directions_of(job, ahead, draws_of(pieces)).clone();
    const at::Tensor directions = job.group.transposed ? stored.mT() : stored;
    for (int64_t i = 0; i < std::ssize(pieces); ++i) {
      known_[{pieces[i].slot->index, pieces[i].block}] = directions[i];
    }
  }

  std::string name() const override { return asked_->name(); }

  at::Tensor subgradient(const at::Tensor& m, Draw draw) const override {
    return asked_->subgradient(m, draw);
  }

  at::Tensor directions(const at::Tensor& batch, const Draws& draws) const override {
    const auto find = [&](int64_t i) { return known_.find({draws.index[i], draws.block[i]}); };
    at::Tensor result = at::empty_like(batch);
    for (int64_t first = 0, end = 1; first < batch.size(0); first = end++) {
      if (const auto found = find(first); found != known_.end()) {
        result[first].copy_(found->second);
        continue;
      }
      while (end < batch.size(0) && find(end) == known_.end()) ++end;
      const Draws some{draws.step.slice(0, first, end),
                       {draws.index.begin() + first, draws.index.begin() + end},
                       {draws.block.begin() + first, draws.block.begin() + end}};
      result.slice(0, first, end)
          .copy_(checked_directions(*asked_, batch.slice(0, first, end), some));
    }
    return result;
  }

 private:
  std::shared_ptr<const Potential> asked_;
  std::map<std::pair<int64_t, int64_t>, at::Tensor> known_;  ///< By index and block.
};

/// The slots that will step, for as long as their directions fit in `bytes`, which is reduced.
std::vector<Weight> slots_within(const Group& group, int64_t& bytes) {
  std::vector<Weight> slots;
  for (const Weight& slot : group.weights) {
    if (!slot.grad.defined() || distributed::is_shared(slot, group)) continue;
    if (std::cmp_greater(slot.momentum.nbytes(), bytes)) continue;
    bytes -= static_cast<int64_t>(slot.momentum.nbytes());
    slots.push_back(slot);
  }
  return slots;
}

}  // namespace

void read_matrices(const Group& group, std::vector<Weight> slots, const LossScale& loss_scale,
                   const BatchReader& read) {
  if (std::ranges::all_of(group.rules, &Rule::is_adam)) return;
  for (Weight& slot : slots) {
    for (at::Tensor* array : {&slot.param, &slot.grad, &slot.momentum}) *array = plain(*array);
  }
  const auto kind = [](const Weight& slot) {
    return std::pair(slot.momentum.device(), slot.momentum.scalar_type());
  };
  for (auto begin = slots.begin(); begin != slots.end();) {
    const auto wanted = kind(*begin);
    const auto end =
        std::stable_partition(begin, slots.end(), [&](auto& slot) { return kind(slot) == wanted; });
    const c10::DeviceGuard guard(wanted.first);
    const LossScale here = loss_scale_on(loss_scale, wanted.first);
    for (size_t rule = 0; rule < group.rules.size(); ++rule) {
      if (group.rules[rule].is_adam()) continue;
      Job job{group, group.rules[rule], {}, {}, here};
      for (const Weight& slot : std::span(begin, end)) append_pieces(slot, group, rule, job.pieces);
      if (job.pieces.empty()) continue;
      for (const auto batch : batches_of(job.pieces, job.most_elements(kLiveCopies))) {
        read(job, batch);
      }
    }
    begin = end;
  }
}

std::vector<Group> with_directions_ahead(std::span<const Group> groups,
                                         const LossScale& loss_scale) {
  if (std::ranges::none_of(groups, uses_users_potential)) return {};
  std::vector<Group> result;
  int64_t bytes = kScratchCapBytes;
  for (const Group& group : groups) {
    Group& copy = result.emplace_back(group);
    if (!uses_users_potential(group)) continue;
    std::map<const Rule*, std::shared_ptr<AskedAhead>> stand_ins;
    for (size_t i = 0; i < group.rules.size(); ++i) {
      const Rule& rule = group.rules[i];
      if (!has_users_potential(rule)) continue;
      copy.rules[i].potential = stand_ins[&rule] = std::make_shared<AskedAhead>(rule.potential);
    }
    read_matrices(group, slots_within(group, bytes), loss_scale,
                  [&](const Job& job, std::span<const Piece> batch) {
                    if (stand_ins.contains(&job.rule)) stand_ins[&job.rule]->ask(job, batch);
                  });
  }
  return result;
}

}  // namespace rankone::engine
