#pragma once

#include <cstdint>
#include <string_view>

#include "routing/facts.h"

namespace rankone::routing {

/// What a parameter's dotted name says about it, by the conventions of common model libraries.
enum class NameRole : uint8_t {
  Other,
  Embedding,   ///< Token, position and class embeddings.
  Head,        ///< The output layer.
  NormOrBias,  ///< Norms, biases and gains, whatever their shape.
  Query,
  Key,
  QueryKeyValue,  ///< A fused attention input projection.
  Experts,        ///< A stack of expert matrices.
};

NameRole role_of_name(std::string_view name);

/// Whether one of the dotted name's components, in lower case, is among these.
bool has_component(std::string_view name, Vocabulary components);

bool names_a_convolution(std::string_view name);

}  // namespace rankone::routing
