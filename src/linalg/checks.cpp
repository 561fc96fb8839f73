#include "linalg/checks.h"

#include <cmath>

namespace rankone::linalg {

void check_non_negative(std::string_view name, double value) {
  TORCH_CHECK_VALUE(std::isfinite(value) && value >= 0, name,
                    " must be finite and at least 0, but got ", value);
}

void check_supported(const at::Tensor& tensor, std::string_view what, std::string_view name) {
  const at::ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK_TYPE(
      dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 || dtype == at::kHalf,
      what, name, " must be float32, float64, bfloat16 or float16, but is ",
      tensor.is_complex() ? "complex: " : "", dtype);
  TORCH_CHECK_TYPE(tensor.layout() == at::kStrided && !tensor.is_nested(), what, name,
                   " must be dense, not sparse or nested, but has layout ", tensor.layout());
  TORCH_CHECK_TYPE(!tensor.key_set().has(c10::DispatchKey::Python), what, name,
                   " must be a plain tensor, but is a subclass with its own __torch_dispatch__");
}

}  // namespace rankone::linalg
