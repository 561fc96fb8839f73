#pragma once

#include "engine/group.h"

// What a weight keeps between steps. Allocation, checks and checkpoints follow from one list.
namespace rankone::engine {

inline constexpr const char* kSecondMoment = "exp_avg_sq";

bool uses_adam(const Group& group);

struct StateEntry {
  std::string name;
  std::vector<int64_t> sizes;  ///< On this rank.
  at::ScalarType dtype;
  /// Its leading dimensions are cut between ranks as the weight's are. Otherwise each has it whole.
  bool is_sharded = false;
};

/// The state that the group's rules need for this weight, the step count included.
std::vector<StateEntry> declare_state(const Group& group, const Weight& weight);

/// The state before the first step.
State new_state(const Group& group, const Weight& weight);

/// Checked copies of a checkpoint's tensors, as declared and on the weight's device. Other keys
/// are ignored.
State load_state(const Group& group, const Weight& weight, const State& saved);

}  // namespace rankone::engine
