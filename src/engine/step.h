#pragma once

#include <c10/core/InferenceMode.h>

#include <span>
#include <unordered_set>

#include "engine/plan.h"
#include "linalg/plain_math.h"

namespace rankone::engine {

/// Whether the rule runs a user's own code.
bool may_throw(const Rule& rule);

/// One step on groups that check_step has passed. Making it does all that can still fail, and
/// changes no weight: it allocates missing state, and asks a user's potential for its directions.
class Step {
 public:
  /// It leaves out the weights for which `is_left_out` holds, apart from allocating their state.
  Step(std::span<Group> groups, const LossScale& loss_scale,
       bool (*is_left_out)(const Weight&, const Group&));

  void run();

 private:
  // State made under inference mode could never be updated outside it.
  c10::InferenceMode inference_{false};
  linalg::PlainMathGuard guard_;
  const LossScale& loss_scale_;
  std::vector<std::pair<const Group*, const Weight*>> weights_;
  std::unordered_set<const Weight*> aliased_;
  Answers answers_;
};

}  // namespace rankone::engine
