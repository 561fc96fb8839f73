#pragma once

#include <ATen/core/Tensor.h>

namespace rankone::linalg {

/// H x for a (count, 2^k, columns) tensor, where H is Sylvester's Hadamard matrix, normalized.
at::Tensor walsh_hadamard(at::Tensor x);

}  // namespace rankone::linalg
