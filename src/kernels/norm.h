#pragma once

#include <cmath>

#include "kernels/element_math.h"

namespace rankone::kernels {

/// A power of two that brings any value of T whose square is out of range back into it.
template <class T>
struct NormRange;
template <>
struct NormRange<float> {
  static constexpr float kStretch = 0x1p80F, kLowest = 0x1p-60F, kHighest = 0x1p120F;
};
template <>
struct NormRange<double> {
  static constexpr double kStretch = 0x1p600, kLowest = 0x1p-600, kHighest = 0x1p1000;
};

/// A sum of squares that neither overflows nor underflows, in one pass and with no branch: it is
/// kept at three scales, of which one is always in range (after Blue, 1978).
template <class V>
struct SquareSum {
  V stretched;
  V plain;
  V shrunk;

  RANKONE_INLINE static SquareSum zero() { return {V(0), V(0), V(0)}; }

  template <class T>
  RANKONE_INLINE void add_square(V x) {
    const V up = x * V(NormRange<T>::kStretch);
    const V down = x * V(1 / NormRange<T>::kStretch);
    stretched = Math<V>::multiply_add(up, up, stretched);
    plain = Math<V>::multiply_add(x, x, plain);
    shrunk = Math<V>::multiply_add(down, down, shrunk);
  }

  template <class Other>
  RANKONE_INLINE void add(const SquareSum<Other>& other) {
    stretched = stretched + V(other.stretched);
    plain = plain + V(other.plain);
    shrunk = shrunk + V(other.shrunk);
  }
};

/// A norm as root / scale, since the quotient itself may be out of range.
template <class V>
struct ScaledNorm {
  V root;
  V scale;
};

/// The norm of values of type T.
template <class T, class V>
RANKONE_INLINE ScaledNorm<V> scaled_norm(const SquareSum<V>& sum) {
  using Range = NormRange<T>;
  if (sum.plain > Range::kHighest) return {std::sqrt(sum.shrunk), V(1 / Range::kStretch)};
  if (sum.plain < Range::kLowest) return {std::sqrt(sum.stretched), V(Range::kStretch)};
  return {std::sqrt(sum.plain), V(1)};
}

template <class T>
RANKONE_INLINE T norm_of(const SquareSum<T>& sum) {
  const ScaledNorm<T> norm = scaled_norm<T>(sum);
  return norm.root / norm.scale;
}

/// Multiplication by first * second, in two steps because the product may be out of range.
struct Scaling {
  double first = 1;
  double second = 1;
};

/// Asks for the Scaling by target / max(norm, floor).
struct NormGoal {
  double target = 1;
  double floor = 0;
};

template <class T>
RANKONE_INLINE Scaling scaling_towards(NormGoal goal, const SquareSum<double>& sum) {
  const ScaledNorm<double> norm = scaled_norm<T>(sum);
  if (norm.root == 0) return {1, 0};
  const double floor = goal.floor * norm.scale;
  // A NaN norm fails the comparison, and so reaches the result.
  return {norm.scale, goal.target / (norm.root < floor ? floor : norm.root)};
}

}  // namespace rankone::kernels
