#pragma once

#include <ATen/core/Tensor.h>
#include <rankone/potential.h>

#include <string_view>

#include "linalg/full_precision.h"
#include "linalg/plain_math.h"

// What the potentials share.
namespace rankone::potentials {

/// Throws unless `m` is one float32 or float64 matrix with at least one element.
void check_matrix(const at::Tensor& m, std::string_view method);

/// Opens a method on one matrix: checks the matrix, then turns off autograd, autocast and TF32.
class MatrixCall {
 public:
  MatrixCall(const Potential& potential, const at::Tensor& m, std::string_view method);

 private:
  linalg::PlainMathGuard guard_;
  linalg::FullPrecision precision_;
};

/// Each column divided by its norm. A zero column has no direction, and becomes the first axis.
at::Tensor unit_columns(const at::Tensor& m);

/// The decomposition of m^T from that of m.
Decomposition transposed(Decomposition terms);

/// Throws if a term for each entry of `m` is past kMaxFactorElements.
void check_full_system_size(const at::Tensor& m);

/// The terms u_i v_j^T with `coefficients[i][j]`, in row-major order.
Decomposition full_system(const at::Tensor& coefficients, const at::Tensor& u, const at::Tensor& v);

}  // namespace rankone::potentials
