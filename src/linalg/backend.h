#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/backend.h"

// Hands tensors to the kernels.
namespace rankone::linalg {

/// Null where we have no kernels. For an accelerator, `device` must be the current one.
const kernels::Backend* backend_for(at::Device device);

kernels::Dtype kernel_dtype(at::ScalarType dtype);

/// A contiguous (count, rows, columns) tensor; see TallBatch::of.
kernels::TallBatch tall_batch(const at::Tensor& batch, bool prefer_columns = false);

/// One buffer that is lent again and again, since fresh pages cost as much as a pass over them.
class Scratch final : public kernels::Workspace {
 public:
  explicit Scratch(at::Device device) : device_(device) {}

  void* take(int64_t bytes) override;
  at::Tensor tensor(at::IntArrayRef sizes, at::ScalarType dtype);

 private:
  at::Device device_;
  at::Tensor buffer_;
};

}  // namespace rankone::linalg
