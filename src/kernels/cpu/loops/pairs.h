#pragma once

#include "kernels/cpu/loops/products.h"

// bfloat16 products for AVX-512. A lane of an operand holds two terms of a sum, so the operand is
// a float32 panel of half the rows, and the float32 tiling serves unchanged.
namespace rankone::kernels::cpu::CPU_CAPABILITY {

struct Pairs {
  // Written out, because a compiler flag would allow the instruction everywhere in this file.
  RANKONE_INLINE static __m512 multiply_add(__m512 a, __m512 b, __m512 sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

/// Rounds one vector to the nearest bfloat16 values in place, and returns their bits.
RANKONE_INLINE __m512i round_in_place(float* values) {
  const __m512i bits = _mm512_loadu_si512(values);
  const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  const __m512i raised = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
  const __m512i rounded = _mm512_and_si512(raised, _mm512_set1_epi32(-0x10000));
  _mm512_storeu_si512(values, rounded);
  return rounded;
}

inline void pair_rows(float* panel, int64_t rows, float* pairs) {
  for (int64_t pair = 0; pair < rows / 2; ++pair) {
    for (int64_t j = 0; j < kWidth; j += kLanes<float>) {
      float* first = panel + (2 * pair * kWidth) + j;
      const __m512i low = _mm512_srli_epi32(round_in_place(first), 16);
      _mm512_storeu_si512(pairs + (pair * kWidth) + j,
                          _mm512_or_si512(low, round_in_place(first + kWidth)));
    }
  }
}

/// Writes a rounded tile's transpose as pairs, and then scales the tile's columns.
RANKONE_INLINE void pair_columns_and_scale(float* tile, const float* scales, float* pairs) {
  using V = Vector<float>;
  const __m512i upper_halves =
      _mm512_set_epi16(63, 61, 59, 57, 55, 53, 51, 49, 47, 45, 43, 41, 39, 37, 35, 33, 31, 29, 27,
                       25, 23, 21, 19, 17, 15, 13, 11, 9, 7, 5, 3, 1);
  alignas(64) float narrow[kWidth * kHalfWidth];
  for (int64_t i = 0; i < kWidth; ++i) {
    float* row = tile + (i * kWidth);
    _mm512_store_si512(narrow + (i * kHalfWidth),
                       _mm512_permutex2var_epi16(_mm512_loadu_si512(row), upper_halves,
                                                 _mm512_loadu_si512(row + kHalfWidth)));
    (V::loadu(row) * V::loadu(scales)).store(row);
    (V::loadu(row + kHalfWidth) * V::loadu(scales + kHalfWidth)).store(row + kHalfWidth);
  }
  for (int64_t i = 0; i < kWidth; i += kHalfWidth) {
    at::vec::transpose_mxn<float, kHalfWidth, kHalfWidth>(narrow + (i * kHalfWidth), kHalfWidth,
                                                          pairs + i, kWidth);
  }
}

inline void multiply_rows_by_pairs(const Panels<float>& tall, const Panels<float>& square,
                                   const float* diagonal, Range rows, float* buffer) {
  const Panels<float> left{buffer, square.rows, rows.end - rows.begin};
  for (int64_t panel = 0; panel < tall.count; ++panel) {
    for (int64_t i = 0; i < left.count; ++i) {
      pair_columns_and_scale(tile_at(tall, rows.begin + i, panel), diagonal + (panel * kWidth),
                             tile_at(left, 0, i) + (panel * kWidth * kWidth / 2));
    }
  }
  const Panels<float> out{tile_at(tall, rows.begin, 0), tall.rows, tall.count};
  multiply_tiles<Pairs, false, float>({out, left, square, out, 1, 1}, {0, left.count},
                                      {0, tall.count});
}

}  // namespace rankone::kernels::cpu::CPU_CAPABILITY
