#pragma once

#include <cstdint>

#include "kernels/inline.h"
#include "kernels/random.h"

namespace rankone::kernels {

/// The Hadamard basis of any size: A^T flips signs and transforms the first `length` rows, then
/// does the same to the last `length`. It is part of the checkpoint format.
struct HadamardWindows {
  int64_t size;
  int64_t length;  ///< The largest power of two within `size`.
  int count;

  RANKONE_INLINE int64_t start(int window) const { return window == 0 ? 0 : size - length; }
};

RANKONE_INLINE HadamardWindows hadamard_windows(int64_t size) {
  // One round on fewer rows has so few distinct bases that steps would repeat them.
  constexpr int64_t kShortestSingleWindow = 64;
  int64_t length = 1;
  while (length * 2 <= size) length *= 2;
  if (size == 1) return {size, length, 0};
  return {size, length, length == size && size >= kShortestSingleWindow ? 1 : 2};
}

/// Bit (row % 32) is set if that row of the window is negated.
RANKONE_INLINE uint32_t hadamard_sign_word(uint64_t key, int window, int64_t row) {
  return random_bits(key, static_cast<uint32_t>(row / 32), static_cast<uint32_t>(window));
}

/// An unnormalized Walsh-Hadamard transform of values in registers.
template <int kRadix, class V>
RANKONE_INLINE void butterflies(V* values) {
  RANKONE_UNROLL
  for (int half = 1; half < kRadix; half *= 2) {
    RANKONE_UNROLL
    for (int i = 0; i < kRadix; ++i) {
      if ((i & half) == 0) {
        const V low = values[i];
        values[i] = low + values[i + half];
        values[i + half] = low - values[i + half];
      }
    }
  }
}

/// When a round of butterflies multiplies by the window's signs.
enum class Signs : uint8_t { Never, Before, After };

/// The round on neighbouring rows, from `row` on, which also carries the signs and the scale.
template <int kRadix, Signs kSigns, class V, class T>
RANKONE_INLINE void signed_butterflies(V* values, uint32_t sign_word, int64_t row, T scale) {
  if constexpr (kSigns != Signs::Before) butterflies<kRadix>(values);
  if constexpr (kSigns != Signs::Never) {
    const uint32_t flips = sign_word >> (row % 32);
    RANKONE_UNROLL
    for (int i = 0; i < kRadix; ++i) {
      values[i] = values[i] * V(scale * T(1 - (2 * static_cast<int>((flips >> i) & 1))));
    }
  }
  if constexpr (kSigns == Signs::Before) butterflies<kRadix>(values);
}

/// What a row of this norm is multiplied by. A zero row stays zero.
template <class T>
RANKONE_INLINE T row_factor(T norm, T eps) {
  return norm == 0 ? T(0) : 1 / (norm + eps);
}

}  // namespace rankone::kernels
