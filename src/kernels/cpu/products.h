#pragma once

#include <cstdint>
#include <utility>

#include "kernels/cpu/panels.h"

namespace rankone::kernels::cpu {

/// The products of a Newton-Schulz iteration on one tall matrix Y.
template <class T>
class PanelProducts {
 public:
  using Square = Panels<T>;

  /// The `spare` elements needed for this many squares.
  static int64_t spare_elements(const PanelBatch<T>& batch, int64_t squares, int64_t threads);

  explicit PanelProducts(const PackedMatrix<T>& matrix);

  Square new_square();
  /// out = Y^T Y
  void gram(Square& out) const;
  /// out = alpha a b + beta c, which the caller knows to be symmetric.
  void symmetric(Square& out, const Square& a, const Square& b, double alpha, const Square& c,
                 double beta) const;
  /// out = a + shift I
  void shifted(Square& out, const Square& a, double shift) const;
  /// Y = Y a + beta Y
  void multiply(const Square& a, double beta) const;

 private:
  friend class PairProducts;

  T* take(int64_t elements) { return std::exchange(unused_, unused_ + elements); }

  Panels<T> tall_;
  T* buffers_;
  T* unused_;
};

/// The same members, with bfloat16 operands wherever Y is one, and float32 sums. Only where
/// has_fast_pairs().
class PairProducts {
 public:
  using Square = Panels<float>;

  static int64_t spare_elements(const PanelBatch<float>& batch, int64_t squares, int64_t threads);

  /// The Gram form needs more digits in its squares than `narrow_squares` would leave.
  PairProducts(const PackedMatrix<float>& matrix, bool narrow_squares);

  Square new_square() { return wide_.new_square(); }
  void gram(Square& out) const;
  void symmetric(Square& out, const Square& a, const Square& b, double alpha, const Square& c,
                 double beta) const;
  void shifted(Square& out, const Square& a, double shift) const { wide_.shifted(out, a, shift); }
  /// Spoils `a`, and needs Y as gram() left it.
  void multiply(const Square& a, double beta) const;

 private:
  /// Rounds the matrix in place too, so that it agrees with its pairs as an addend.
  Panels<float> pairs_of(const Panels<float>& matrix) const;

  PanelProducts<float> wide_;
  bool narrow_squares_;
  float* pairs_;
  float* diagonal_;
};

}  // namespace rankone::kernels::cpu
