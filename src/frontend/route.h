#pragma once

#include "frontend/facts.h"

namespace rankone::frontend {

/// What an optimizer remembers of how it routed a weight.
struct Route {
  Weight weight;
  std::vector<std::string> rules;
  std::string reason;
};

}  // namespace rankone::frontend
