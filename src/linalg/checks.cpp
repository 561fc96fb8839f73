#include "linalg/checks.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <cmath>

namespace rankone::linalg {

void check_non_negative(std::string_view name, double value) {
  TORCH_CHECK_VALUE(std::isfinite(value) && value >= 0, name,
                    " must be finite and at least 0, but got ", value);
}

bool is_tracing() {
  using c10::DispatchKey;
  using Mode = c10::impl::TorchDispatchModeKey;
  const auto is_on = [](Mode mode) {
    return c10::impl::TorchDispatchModeTLS::get_mode(mode).has_value();
  };
  constexpr c10::DispatchKeySet kRecorders({DispatchKey::Tracer, DispatchKey::Functionalize,
                                            DispatchKey::PreDispatch,
                                            DispatchKey::FuncTorchDynamicLayerFrontMode});
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(kRecorders) ||
         is_on(Mode::FAKE) || is_on(Mode::PROXY) || is_on(Mode::FUNCTIONAL);
}

int64_t extent_of(const at::Tensor& tensor) {
  int64_t extent = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    extent += (tensor.sizes()[dim] - 1) * tensor.strides()[dim];
  }
  return extent;
}

void check_storage(const at::Tensor& tensor, std::string_view what, std::string_view name) {
  if (tensor.numel() == 0 || tensor.is_meta() || tensor._is_zerotensor() || is_tracing()) return;
  const int64_t needed = (tensor.storage_offset() + extent_of(tensor)) * tensor.element_size();
  const auto held = tensor.has_storage() ? static_cast<int64_t>(tensor.storage().nbytes()) : 0;
  TORCH_CHECK_VALUE(held >= needed, what, name, " needs ", needed, " bytes, but its storage has ",
                    held, ": it was freed or shrunk, as sharding and offloading wrappers do");
}

void check_supported(const at::Tensor& tensor, std::string_view what, std::string_view name) {
  const at::ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK_TYPE(
      dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 || dtype == at::kHalf,
      what, name, " must be float32, float64, bfloat16 or float16, but is ",
      tensor.is_complex() ? "complex: " : "", dtype);
  TORCH_CHECK_TYPE(tensor.layout() == at::kStrided && !tensor.is_nested(), what, name,
                   " must be dense, not sparse or nested, but has layout ", tensor.layout());
  TORCH_CHECK_TYPE(!tensor.key_set().has(c10::DispatchKey::Python) || is_tracing(), what, name,
                   " must be a plain tensor, but is a subclass with its own __torch_dispatch__");
  check_storage(tensor, what, name);
}

}  // namespace rankone::linalg
