#pragma once

#include <ATen/core/Tensor.h>

namespace rankone::linalg {

/// The products of a Newton-Schulz iteration on a batch, in ATen. The members are those of
/// kernels::cpu::PanelProducts, and the matrices may be tall or wide.
class AtenProducts {
 public:
  explicit AtenProducts(at::Tensor batch) : y_(std::move(batch)) {}

  static at::Tensor new_square() { return {}; }
  void gram(at::Tensor& out) const;
  static void symmetric(at::Tensor& out, const at::Tensor& a, const at::Tensor& b, double alpha,
                        const at::Tensor& c, double beta);
  /// Takes the memory of `a`.
  static void shifted(at::Tensor& out, at::Tensor& a, double shift);
  void multiply(const at::Tensor& a, double beta);

  const at::Tensor& result() const { return y_; }

 private:
  bool is_tall() const { return y_.size(1) > y_.size(2); }

  at::Tensor y_;
};

}  // namespace rankone::linalg
