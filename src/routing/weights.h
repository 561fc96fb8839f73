#pragma once

#include <span>

#include "routing/facts.h"
#include "routing/names.h"

namespace rankone::routing {

/// What a parameter is, going by its layer, its name or its shape.
struct Weight {
  std::string name;
  Shape shape;
  NameRole named = NameRole::Other;
  const Module* layer = nullptr;  ///< For an adapter's weight, the layer that it adapts.
  Role role = Role::Vector;
  std::string reason;
  std::optional<std::string> layout;
  bool transposed = false;
};

/// `has_layout` is whether the user says how to read three or more dimensions.
std::vector<Weight> read_weights(std::span<const Facts> facts, bool has_layout);

/// The layer itself, or the one inside it if it is an adapter's wrapper.
const Module& base_layer(const Module& layer);

}  // namespace rankone::routing
