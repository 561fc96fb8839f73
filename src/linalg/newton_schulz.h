#pragma once

#include <ATen/core/Tensor.h>
#include <rankone/orthogonalize.h>

#include "kernels/backend.h"

namespace rankone::linalg {

/// Throws, under the optimizers' argument names, if an option is out of range.
void check_options(const NewtonSchulzOptions& options);

/// The dtype of the batch for matrices stored as `like`. It is that of the products,
/// except that int16 ones work on a float32 batch. Throws for int16 off the CPU.
at::ScalarType iteration_dtype(const NewtonSchulzOptions& options, const at::Tensor& like);

/// Iterates on a contiguous (count, rows, columns) batch whose Frobenius norms are at most 1. The
/// result is contiguous, and may be `batch` itself, overwritten.
at::Tensor iterate(at::Tensor batch, const NewtonSchulzOptions& options,
                   kernels::Workspace& workspace);

}  // namespace rankone::linalg
