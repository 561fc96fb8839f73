#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <rankone/potential.h>

#include "linalg/checks.h"
#include "linalg/plain_math.h"
#include "potentials/matrix.h"

namespace rankone {

void potentials::check_matrix(const at::Tensor& m, std::string_view method) {
  linalg::check_supported(m, "the input of ", method);
  TORCH_CHECK_TYPE(m.element_size() >= 4, method, " needs float32 or float64, but got ",
                   m.scalar_type());
  TORCH_CHECK_VALUE(m.dim() == 2 && m.numel() > 0, method,
                    " needs one non-empty matrix, but got shape ", m.sizes());
}

Draws Draws::single(Draw draw, at::Device device) {
  return {at::full({1}, draw.step, at::TensorOptions(at::kLong).device(device)),
          {draw.index},
          {draw.block}};
}

at::Tensor Potential::direction(const at::Tensor& m, Draw draw) const {
  return subgradient(m, draw);
}

at::Tensor Potential::directions(const at::Tensor& batch, const Draws& draws) const {
  const at::Tensor steps = draws.step.cpu();
  at::Tensor result = at::empty_like(batch);
  for (int64_t i = 0; i < batch.size(0); ++i) {
    const at::Tensor m = batch[i];
    const at::Tensor d = direction(m, {steps[i].item<int64_t>(), draws.index[i], draws.block[i]});
    TORCH_CHECK_VALUE(d.sizes() == m.sizes(), name(), " must return a direction of shape ",
                      m.sizes(), ", but returned ", d.sizes());
    result[i].copy_(d);
  }
  return result;
}

at::Tensor BatchedPotential::direction(const at::Tensor& m, Draw draw) const {
  potentials::check_matrix(m, "direction");
  check_size(m.size(0), m.size(1));
  const linalg::PlainMathGuard guard;
  return directions(m.unsqueeze(0), Draws::single(draw, m.device())).squeeze(0);
}

}  // namespace rankone
