#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace rankone::potentials {

/// Throws unless `m` is one float32 or float64 matrix with at least one element.
void check_matrix(const at::Tensor& m, std::string_view method);

}  // namespace rankone::potentials
