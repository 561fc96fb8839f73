#pragma once

#include <ATen/cpu/vec/functional.h>

#include "kernels/cpu/loops/integers.h"
#include "kernels/cpu/loops/words.h"

// Products for a matrix with no more rows than a tile. Its panels run along the long side, so every
// lane is in use however few the rows are.
namespace rankone::kernels::cpu::CPU_CAPABILITY {

inline constexpr int64_t kGroup = ThinLoops::kRowMultiple;

inline void thin_product(const Product<float>& product) {
  const int64_t rows = product.right.rows;
  alignas(64) float result[kWidth * kWidth];
  for (int64_t panel = 0; panel < product.right.count; ++panel) {
    for (int64_t row = 0; row < rows; row += kGroup) {
      RowSums<float, 0, kGroup> sums;
      multiply_in_registers<Plain, float>(
          {.out = result + (row * kWidth),
           .left = product.left.data + row,
           .right = tile_at(product.right, 0, panel),
           .addend = tile_at(product.addend, 0, panel) + (row * kWidth),
           .depth = rows,
           .alpha = product.alpha,
           .beta = product.beta},
          sums);
    }
    float* out = tile_at(product.out, 0, panel);
    for (int64_t i = 0; i < rows * kWidth; i += kHalfWidth) {
      Vector<float>::loadu(result + i).store(out + i);
    }
  }
}

inline void thin_gram(const Panels<float>& y, float* out) {
  using V = Vector<float>;
  // A stretch of panels stays in L1 while each pair of its rows is summed.
  const int64_t stretch = kSliceBytes / (y.rows * kWidth * int64_t{sizeof(float)});
  V totals[kWidth * (kWidth + kGroup) / 2];
  for (int64_t begin = 0; begin < y.count; begin += stretch) {
    const float* const end = tile_at(y, 0, smaller(begin + stretch, y.count));
    V* total = totals;
    for (int64_t i = 0; i < y.rows; i += kGroup) {
      for (int64_t j = i; j < y.rows; j += 2) {
        RowSums<float, 0, kGroup> sums;
        for (const float* panel = tile_at(y, 0, begin); panel != end; panel += y.rows * kWidth) {
          RANKONE_UNROLL
          for (int64_t half = 0; half < kWidth; half += kHalfWidth) {
            const V first = V::loadu(panel + (j * kWidth) + half);
            const V second = V::loadu(panel + ((j + 1) * kWidth) + half);
            sums.for_each([&](int64_t row, V& with_first, V& with_second) RANKONE_LAMBDA {
              RawFloats x = V::loadu(panel + ((i + row) * kWidth) + half);
              asm("" : "+v"(x));  // GCC would load it twice.
              with_first = at::vec::fmadd(V(x), first, with_first);
              with_second = at::vec::fmadd(V(x), second, with_second);
            });
          }
        }
        sums.for_each([&](int64_t, V& with_first, V& with_second) RANKONE_LAMBDA {
          total[0] = begin == 0 ? with_first : total[0] + with_first;
          total[1] = begin == 0 ? with_second : total[1] + with_second;
          total += 2;
        });
      }
    }
  }
  memset(out, 0, y.rows * kWidth * sizeof(float));
  const V* total = totals;
  for (int64_t i = 0; i < y.rows; i += kGroup) {
    for (int64_t j = i; j < y.rows; j += 2) {
      for (int64_t n = 0; n < 2 * kGroup; ++n) {
        const int64_t row = i + (n / 2), column = j + (n % 2);
        out[(row * kWidth) + column] = out[(column * kWidth) + row] =
            at::vec::vec_reduce_all<float>([](V a, V b) { return a + b; }, *total++);
      }
    }
  }
}

template <bool kPack>
void move_thin(float* stored, int64_t rows, int64_t length, bool is_wide, const Panels<float>& y) {
  using V = Vector<float>;
  for (int64_t panel = 0; panel < y.count; ++panel) {
    float* const packed = tile_at(y, 0, panel);
    const int64_t first = panel * kWidth;
    const int64_t count = smaller(kWidth, length - first);
    if (kPack && (count < kWidth || rows < y.rows))
      memset(packed, 0, y.rows * kWidth * sizeof(float));
    // A row at a time, since rows a power of two apart push each other out of L1.
    for (int64_t i = 0; is_wide && i < rows; ++i) {
      float* there = stored + (i * length) + first;
      float* here = packed + (i * kWidth);
      __builtin_prefetch(there + (8 * kWidth), 0, 2);
      for_each_vector(count, [&](int64_t j, int64_t lanes) RANKONE_LAMBDA {
        V::loadu((kPack ? there : here) + j, lanes).store((kPack ? here : there) + j, lanes);
      });
    }
    for (int64_t j = 0; !is_wide && j < count; j += kHalfWidth) {
      const int64_t lanes = smaller(kHalfWidth, count - j);
      for (int64_t i = 0; i < rows; i += kHalfWidth) {
        float* there = stored + ((first + j) * rows) + i;
        float* here = packed + (i * kWidth) + j;
        const int64_t some = smaller(kHalfWidth, rows - i);
        if (kPack) transpose_corner(there, rows, here, kWidth, lanes, some);
        if (!kPack) transpose_corner(here, kWidth, there, rows, some, lanes);
      }
    }
  }
}

}  // namespace rankone::kernels::cpu::CPU_CAPABILITY
