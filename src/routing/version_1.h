#pragma once

#include "routing/route.h"

namespace rankone::routing {

/// The groups that libtorch's front end made when archives had version 1. Those archives hold no
/// names, so only this says which weight each saved state belongs to. It gives no reasons or
/// doubts.
Routes route_as_version_1(std::span<const Facts> facts, const Request& request);

}  // namespace rankone::routing
