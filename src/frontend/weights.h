#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>

#include "routing/names.h"

namespace rankone::optim {

using routing::NameRole;
using routing::role_of_name;

/// A parameter and what its layer, its name or its shape says about it.
struct Weight {
  enum class Kind : uint8_t {
    Other,
    Hidden,          ///< A hidden layer's matrix, or a stack of them.
    HiddenIfLaidOut  ///< Of three or more dimensions, in a layer that we do not know.
  };

  /// What a module shows of the layers around a fused attention projection.
  struct Surroundings {
    std::optional<int64_t> inputs;
    std::optional<int64_t> output_projection_inputs;
    bool has_separate_query = false;
  };

  at::Tensor param;
  std::string name;  ///< Empty for a bare tensor.
  NameRole role = NameRole::Other;
  Kind kind = Kind::Other;
  std::string reason;
  std::optional<std::string> layout;
  bool transposed = false;
  std::optional<Surroundings> surroundings;
};

}  // namespace rankone::optim
