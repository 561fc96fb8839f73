#pragma once

#include <cstdint>
#include <string_view>

namespace rankone::optim {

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

}  // namespace rankone::optim
