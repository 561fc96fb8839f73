#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace rankone::linalg {

/// float64 stays; the other dtypes are computed with in float32.
inline at::ScalarType math_dtype(at::ScalarType stored) {
  return stored == at::kDouble ? at::kDouble : at::kFloat;
}

/// Where to take a QR or a singular value decomposition: MPS limits their sizes, or lacks them.
inline at::Tensor for_decomposition(const at::Tensor& m) { return m.is_mps() ? m.cpu() : m; }

/// Turns off autograd, and any autocast of the caller's, which would narrow our products.
class PlainMathGuard {
  c10::AutoGradMode no_grad_{false};
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

}  // namespace rankone::linalg
