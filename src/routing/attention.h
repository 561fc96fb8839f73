#pragma once

#include "routing/weights.h"

// Finds the query, key and value parts of a fused attention projection.
namespace rankone::routing {

struct Part {
  int64_t outputs;
  bool is_query_or_key;
};

bool is_fused(const Weight& weight);

/// With only a name to go by, the shape tells: a fused projection has more outputs.
bool is_stored_transposed(const Weight& weight);

/// The parts in storage order, or none where that order is not certain.
std::vector<Part> fused_parts(const Weight& weight, bool transposed);

}  // namespace rankone::routing
