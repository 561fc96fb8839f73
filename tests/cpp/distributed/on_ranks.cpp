// The libtorch front end on the ranks of a process group. Each function returns what went wrong.

#include <rankone/rankone.h>

#include <string>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

namespace {

struct Weights {
  std::vector<at::Tensor> tensors;

  explicit Weights(int count) {
    at::manual_seed(0);
    for (int i = 0; i < count; ++i) tensors.push_back(at::randn({6, 5}).requires_grad_());
  }

  at::Tensor after_steps(rankone::Optimizer& optimizer) const {
    for (int step = 0; step < 3; ++step) {
      at::manual_seed(step + 1);
      for (const at::Tensor& weight : tensors) weight.mutable_grad() = at::randn_like(weight);
      optimizer.step();
    }
    return at::stack(tensors);
  }
};

template <class Optimizer, class Group>
void check_matches_one_process(const Group& group) {
  const Weights alone(4);
  const Weights shared(4);
  Optimizer reference(alone.tensors);
  Optimizer optimizer(shared.tensors);
  optimizer.process_group(group);
  TORCH_CHECK(shared.after_steps(optimizer).equal(alone.after_steps(reference)), "updates differ");
  TORCH_CHECK(!shared.tensors[3].equal(Weights(4).tensors[3]), "nothing moved");
  // Three ranks own 2, 1 and 1 of the matrices, and send each to two others after an 8-byte check.
  const rankone::StepCounts counts = optimizer.step_counts();
  const int64_t owned = group->getRank() == 0 ? 2 : 1;
  TORCH_CHECK(counts.matrices == owned && counts.bytes_sent == 2 * ((owned * 6 * 5 * 4) + 8),
              "sent ", counts.bytes_sent, " bytes for ", counts.matrices, " matrices");
}

void step_with_rate_on_rank_1(const c10::intrusive_ptr<c10d::ProcessGroup>& group, double lr) {
  const Weights weights(2);
  rankone::Muon optimizer(weights.tensors);
  optimizer.process_group(group);
  if (group->getRank() == 1) optimizer.param_groups()[0].options().set_lr(lr);
  weights.after_steps(optimizer);
}

template <class Function>
const char* error_of(const char* group_name, const Function& function) {
  static std::string message;
  try {
    function(c10d::resolve_process_group(group_name));
    message.clear();
  } catch (const c10::Error& error) {
    message = error.msg();
  }
  return message.c_str();
}

}  // namespace

extern "C" const char* step_together(const char* group_name) {
  return error_of(group_name, [](const auto& group) {
    check_matches_one_process<rankone::Muon>(group);
    check_matches_one_process<rankone::ROBN>(group->getBackend(at::kCPU));
  });
}

extern "C" const char* disagree_on_momentum(const char* group_name) {
  return error_of(group_name, [](const auto& group) {
    const double momentum = group->getRank() == 1 ? 0.5 : 0.25;
    rankone::Muon(Weights(1).tensors, rankone::MuonOptions().momentum(momentum))
        .process_group(group);
  });
}

extern "C" const char* disagree_on_a_later_group(const char* group_name) {
  return error_of(group_name, [](const auto& group) {
    rankone::Muon optimizer(Weights(1).tensors);
    optimizer.process_group(group);
    try {
      optimizer.add_param_group(Weights(1 + group->getRank()).tensors, rankone::MuonOptions());
    } catch (const c10::ValueError&) {
      TORCH_CHECK(optimizer.param_groups().size() == 1, "the group was kept");
      throw;
    }
  });
}

extern "C" const char* disagree_at_a_step(const char* group_name) {
  return error_of(group_name, [](const auto& group) { step_with_rate_on_rank_1(group, 0.5); });
}

extern "C" const char* refuse_a_step(const char* group_name) {
  return error_of(group_name, [](const auto& group) { step_with_rate_on_rank_1(group, -1); });
}

extern "C" const char* refuse_a_later_group(const char* group_name) {
  return error_of(group_name, [](const auto& group) {
    rankone::Muon optimizer(Weights(1).tensors);
    optimizer.process_group(group);
    optimizer.add_param_group(Weights(1).tensors,
                              rankone::MuonOptions(group->getRank() == 1 ? -1 : 1));
  });
}
