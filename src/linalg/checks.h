#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace rankone::linalg {

/// Throws unless the setting is finite and at least zero.
void check_non_negative(std::string_view name, double value);

/// Whether torch is recording or rewriting this thread's operators, as jit.trace, make_fx,
/// torch.func and FakeTensorMode do. They would not see what our kernels compute.
bool is_tracing();

/// How many elements of its storage lie from a non-empty tensor's first to its last.
int64_t extent_of(const at::Tensor& tensor);

/// Throws if a strided tensor reaches past its storage.
void check_storage(const at::Tensor& tensor, std::string_view what, std::string_view name);

/// Throws unless the tensor is dense, of one of the four floating dtypes, and holds its own data.
/// The message starts with `what` and `name`.
void check_supported(const at::Tensor& tensor, std::string_view what, std::string_view name = "");

}  // namespace rankone::linalg
