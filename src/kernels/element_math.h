#pragma once

#include <cmath>

#include "kernels/inline.h"

namespace rankone::kernels {

/// What per-element arithmetic needs beyond + - * /. The CPU kernels specialize it for vectors.
template <class V>
struct Math {
  RANKONE_INLINE static V multiply_add(V a, V b, V c) { return std::fma(a, b, c); }
  RANKONE_INLINE static V root(V x) { return std::sqrt(x); }
  /// `x`, or zero where `test` is negative.
  RANKONE_INLINE static V unless_negative(V x, V test) { return test < 0 ? V(0) : x; }
  /// Keeps zeros and NaNs.
  RANKONE_INLINE static V sign(V x) { return std::abs(x) > 0 ? std::copysign(V(1), x) : x; }
};

}  // namespace rankone::kernels
