#pragma once

#include "engine/group.h"
#include "engine/int8_momentum.h"

// What a weight keeps between steps. Allocation, checks and checkpoints follow from one list.
namespace rankone::engine {

inline constexpr const char* kSecondMoment = "exp_avg_sq";

bool uses_adam(const Group& group);

/// What the group's potentials keep for the weight: for each name, each block's shape. A name's
/// tensor has that shape if there is one block, and otherwise holds them all in a row.
using OwnState = std::map<std::string, std::map<int64_t, std::vector<int64_t>>>;
OwnState own_state_of(const Group& group, const Weight& weight);

/// The order of dimensions in which a weight such as a channels_last one is contiguous, if its
/// rules give the same step in that order. Otherwise empty. Its state is stored the same way.
std::vector<int64_t> stepping_order(const Group& group, const Weight& weight);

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

/// Checked copies of a checkpoint's tensors, as declared and on the weight's device. Momentum of
/// another dtype is rounded to the nearest, and if int8 it must come with its scales. Other keys
/// are ignored.
State load_state(const Group& group, const Weight& weight, const State& saved);

}  // namespace rankone::engine
