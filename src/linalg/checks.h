#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace rankone::linalg {

/// Throws unless the setting is finite and at least zero.
void check_non_negative(std::string_view name, double value);

/// Throws unless the tensor is dense, of one of the four floating dtypes, and holds its own data.
/// The message starts with `what` and `name`.
void check_supported(const at::Tensor& tensor, std::string_view what, std::string_view name = "");

}  // namespace rankone::linalg
