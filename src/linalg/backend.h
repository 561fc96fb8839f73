#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/backend.h"
#include "kernels/cpu/threads.h"

// Hands tensors to the kernels.
namespace rankone::linalg {

/// Null where we have no kernels. For an accelerator, `device` must be the current one.
/// Under Python, the first call for a CUDA device may compile them.
const kernels::Backend* backend_for(at::Device device);

/// Gives kernels to a type of device that has none built in, as the tests' stand-in device does.
/// They must outlive every step.
void register_backend(at::DeviceType type, const kernels::Backend& backend);

/// The one place that chooses between our kernels and plain ATen, which is null. An empty `fused`
/// takes the kernels only on a CPU.
const kernels::Backend* chosen_backend(at::Device device, std::optional<bool> fused);

/// While it lives, it settles this thread's choices for a device, unless they ask for plain ATen.
class BackendChoice {
 public:
  BackendChoice(at::Device device, const kernels::Backend* backend);
  ~BackendChoice();
  BackendChoice(const BackendChoice&) = delete;
  BackendChoice& operator=(const BackendChoice&) = delete;

 private:
  std::pair<at::Device, const kernels::Backend*> previous_;
};

using kernels::cpu::DenormalsAsZero;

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
