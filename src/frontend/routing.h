#pragma once

#include <string>
#include <vector>

#include "frontend/group_options.h"
#include "frontend/weights.h"

namespace rankone::optim {

struct Route {
  Weight weight;
  Treatment treatment;
  std::string reason;
};

struct RoutedGroup {
  OptionValues options;
  std::vector<Route> routes;
};

/// One group for each kind of route. The first of them stands for the user's group.
std::vector<RoutedGroup> route_group(const std::vector<Weight>& weights, const OptionValues& given,
                                     const OptionValues& defaults);

/// Warns where routing has probably not done what the user meant.
void warn_of_doubts(const std::vector<RoutedGroup>& groups, bool is_whole_optimizer);

}  // namespace rankone::optim
