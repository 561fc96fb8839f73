#pragma once

#include <cstdint>

namespace rankone {

/// This rank's part in a step that it shared with others, from `Optimizer::step_counts`.
struct StepCounts {
  int64_t bytes_sent = 0;   ///< To other ranks.
  int64_t collectives = 0;  ///< How many it took part in.
  int64_t matrices = 0;     ///< How many directions it computed under a matrix rule.
  double flops = 0;         ///< The estimated cost of those, by which ranks are balanced.
};

}  // namespace rankone
