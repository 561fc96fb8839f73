#pragma once

#include "kernels/cpu/loops/products.h"

// Products of 16-bit integers, for AVX2 and AVX-512. A lane holds the terms of two rows that lie
// half a tile apart. It travels in a vector of floats, so that the float32 tiling serves.
namespace rankone::kernels::cpu::CPU_CAPABILITY {

#ifdef CPU_CAPABILITY_AVX512
using RawFloats = __m512;
#else
using RawFloats = __m256;
#endif
using Words = int32_t __attribute__((vector_size(sizeof(Floats))));

RANKONE_INLINE Words words_of(RawFloats x) { return reinterpret_cast<Words>(x); }
RANKONE_INLINE Floats values_of(Words x) { return __builtin_convertvector(x, RawFloats); }

/// Written out, because a compiler flag would allow VNNI everywhere in this file, and because
/// compilers reorder integer sums until they spill.
template <bool kVnni>
RANKONE_INLINE void add_products(RawFloats factor, RawFloats right_low, RawFloats right_high,
                                 Floats& low, Floats& high) {
  RawFloats first = low, second = high;
  if constexpr (kVnni) {
#ifdef CPU_CAPABILITY_AVX512
    asm("vpdpwssd %2, %1, %0" : "+v"(first) : "v"(factor), "v"(right_low));
    asm("vpdpwssd %2, %1, %0" : "+v"(second) : "v"(factor), "v"(right_high));
#else
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(first) : "x"(factor), "x"(right_low));
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(second) : "x"(factor), "x"(right_high));
#endif
  } else {
    // Both products come first, or the sums would take the multipliers' ports more often.
    RawFloats products;
    asm("vpmaddwd %4, %2, %3\n\tvpmaddwd %5, %2, %2\n\tvpaddd %3, %0, %0\n\tvpaddd %2, %1, %1"
        : "+v"(first), "+v"(second), "+&v"(factor), "=&v"(products)
        : "v"(right_low), "v"(right_high));
  }
  low = first;
  high = second;
}

RANKONE_INLINE const float* next_piece(Upcoming& upcoming, const float* otherwise) {
  if (upcoming.pieces == 0) return otherwise;
  --upcoming.pieces;
  upcoming.data += upcoming.pitch;
  return upcoming.data - upcoming.pitch;
}

/// addend + the value of a sum of integer products, given the units of its two operands.
RANKONE_INLINE Floats scaled_sum(Floats sum, Floats right_units, Floats left_unit, Floats addend) {
  return at::vec::fmadd(values_of(words_of(sum)) * right_units, left_unit, addend);
}

template <bool kVnni, class Sums>
RANKONE_INLINE void multiply_integer_rows(const IntegerProduct& product, int64_t band,
                                          int64_t panel, Sums& sums, const float* first_piece,
                                          const float* second_piece) {
  constexpr int64_t kSteps = 4;
  constexpr int64_t kFetched = Upcoming::kPiece * 2 * kSteps / IntegerLoops::kMostTerms;
  const float* const row_units = tile_at(product.left, 0, band);
  const float* const column_units = tile_at(product.right, 0, panel);
  const float* left = row_units + kWidth;
  const float* right = column_units + kWidth;
  const float* const end = right + (product.terms / 2 * kWidth);
  int64_t fetched = 0;
  // As a do-while loop, GCC 12 would keep the sums on the stack.
  while (right != end) {
    __builtin_prefetch(first_piece + fetched, 0, 2);
    __builtin_prefetch(second_piece + fetched, 0, 2);
    RANKONE_UNROLL
    for (int64_t k = 0; k < kSteps * kWidth; k += kWidth) {
      const Floats right_low = Floats::loadu(right + k);
      const Floats right_high = Floats::loadu(right + k + kHalfWidth);
      sums.for_each([&](int64_t row, Floats& low, Floats& high) RANKONE_LAMBDA {
        add_products<kVnni>(Floats(left[k + row]), right_low, right_high, low, high);
      });
    }
    left += kSteps * kWidth;
    right += kSteps * kWidth;
    fetched += kFetched;
  }

  const Floats units_low = Floats(product.alpha) * Floats::loadu(column_units);
  const Floats units_high = Floats(product.alpha) * Floats::loadu(column_units + kHalfWidth);
  float* const out = tile_at(product.out, band, panel);
  // The first terms are added to zeros, which costs no branch.
  alignas(64) static constexpr float kZeros[kWidth * kWidth]{};
  const float* const addend = product.adds ? out : kZeros;
  sums.for_each([&](int64_t row, Floats& low, Floats& high) RANKONE_LAMBDA {
    const Floats unit(row_units[row]);
    const auto finish = [&](Floats sum, Floats units, int64_t offset) RANKONE_LAMBDA {
      scaled_sum(sum, units, unit, Floats::loadu(addend + offset)).store(out + offset);
    };
    finish(low, units_low, row * kWidth);
    finish(high, units_high, (row * kWidth) + kHalfWidth);
  });
}

template <bool kVnni>
void multiply_integers(const IntegerProduct& product, Upcoming& first, Upcoming& second) {
  for (int64_t panel = product.panels.begin; panel < product.panels.end; ++panel) {
    const float* const cached = tile_at(product.right, 0, panel);
    for (int64_t band = 0; band < product.bands_of(panel); ++band) {
      for_each_row_group<float>([&](auto sums) RANKONE_LAMBDA {
        multiply_integer_rows<kVnni>(product, band, panel, sums, next_piece(first, cached),
                                     next_piece(second, cached));
      });
    }
  }
}

/// Calls `function` with the offsets of the two vectors that share a lane, and of their pairs.
template <class Function>
RANKONE_INLINE void for_each_pair_row(int64_t rows, const Function& function) {
  for (int64_t tile = 0; tile < rows * kWidth; tile += kWidth * kWidth) {
    RANKONE_UNROLL
    for (int64_t i = 0; i < kHalfWidth * kWidth; i += kWidth) {
      function(tile + i, tile + i + (kHalfWidth * kWidth), kWidth + (tile / 2) + i);
    }
  }
}

/// What 1 stands for in each of a vector's columns. A column's integers have a norm of at most
/// 46000 + sqrt(terms) / 2, whose square is below 2^31, so by Cauchy-Schwarz no sum overflows.
RANKONE_INLINE Floats column_units(const float* columns, int64_t rows) {
  constexpr int kChains = 4;
  // More than the squares that underflow could add up to, which also keeps a unit above zero.
  constexpr float kLostSquares = 1e-35F;
  Floats squares[kChains], largest[kChains];
  RANKONE_UNROLL
  for (int i = 0; i < kChains; ++i) squares[i] = largest[i] = Floats(0);
  for (int64_t row = 0; row < rows; row += kChains) {
    RANKONE_UNROLL
    for (int i = 0; i < kChains; ++i) {
      const Floats x = Floats::loadu(columns + ((row + i) * kWidth));
      const Floats square = x * x;
      squares[i] = squares[i] + square;
      largest[i] = at::vec::clamp_min(largest[i], square);
    }
  }
  const Floats sum = (squares[0] + squares[1]) + (squares[2] + squares[3]) + Floats(kLostSquares);
  const Floats most = at::vec::clamp_min(at::vec::clamp_min(largest[0], largest[1]),
                                         at::vec::clamp_min(largest[2], largest[3])) +
                      Floats(kLostSquares);
  // maximum keeps a NaN, which then spoils every sum that the column enters.
  return at::vec::maximum(sum, most * Floats(46000.0F * 46000 / 32767 / 32767)).sqrt() *
         Floats(1.0F / 46000);
}

inline void quantize_columns(const float* panel, int64_t rows, float* integers) {
  // Adding this leaves the nearest integer, in two's complement, in the low bits.
  const Floats rounder(0x1.8p23F);
  const Floats units[2] = {column_units(panel, rows), column_units(panel + kHalfWidth, rows)};
  const Floats scales[2] = {Floats(1) / units[0], Floats(1) / units[1]};
  for (int half = 0; half < 2; ++half) units[half].store(integers + (half * kHalfWidth));
  for_each_pair_row(rows, [&](int64_t low, int64_t high, int64_t pairs) RANKONE_LAMBDA {
    RANKONE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto rounded = [&](int64_t offset) RANKONE_LAMBDA {
        const Floats x = Floats::loadu(panel + offset + (half * kHalfWidth));
        return words_of(at::vec::fmadd(x, scales[half], rounder));
      };
      const Words both = (rounded(low) & 0xffff) | (rounded(high) << 16);
      Floats(reinterpret_cast<RawFloats>(both)).store(integers + pairs + (half * kHalfWidth));
    }
  });
}

inline void mirror_tile(const float* from, float* to) { transpose_tile(from, kWidth, to, kWidth); }

inline void quantize_rows(const Panels<float>& panels, int64_t band, float* integers) {
  alignas(64) float turned[IntegerLoops::kMostTerms * kWidth];
  for (int64_t panel = 0; panel < panels.count; ++panel) {
    mirror_tile(tile_at(panels, band, panel), turned + (panel * kWidth * kWidth));
  }
  quantize_columns(turned, panels.count * kWidth, integers);
}

inline void add_scaled(float* panel, int64_t rows, const float* integers, const float* row_factors,
                       const float* column_factors) {
  const Floats units[2] = {Floats::loadu(integers), Floats::loadu(integers + kHalfWidth)};
  const Floats bases[2] = {units[0] * Floats::loadu(column_factors),
                           units[1] * Floats::loadu(column_factors + kHalfWidth)};
  for_each_pair_row(rows, [&](int64_t low, int64_t high, int64_t pairs) RANKONE_LAMBDA {
    RANKONE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto add = [&](Words terms, int64_t offset) RANKONE_LAMBDA {
        const Floats factor =
            at::vec::fmadd(Floats(row_factors[offset / kWidth]), units[half], bases[half]);
        float* out = panel + offset + (half * kHalfWidth);
        at::vec::fmadd(values_of(terms), factor, Floats::loadu(out)).store(out);
      };
      const Words both = words_of(Floats::loadu(integers + pairs + (half * kHalfWidth)));
      add((both << 16) >> 16, low);
      add(both >> 16, high);
    }
  });
}

inline void merge_rows(const StoredRows& rows, const Panels<float>& panels, int64_t band) {
  // Not a structured binding, which clang 14 cannot capture.
  float* const data = rows.data;
  const int64_t height = rows.rows, columns = rows.columns, pitch = rows.pitch;
  const float* const row_factors = rows.row_factors;
  const float* const column_factors = rows.column_factors;
  const bool merges = row_factors != nullptr || column_factors != nullptr;
  const int64_t panel_size = panels.rows * kWidth;
  const int64_t padded_columns = panels.count * kWidth;
  for (int64_t i = 0; i < kWidth; ++i) {
    float* const row = tile_at(panels, band, 0) + (i * kWidth);
    const auto in_band = [&](uint64_t j) { return row + (j / kWidth * panel_size) + (j % kWidth); };
    const auto move = [&](int64_t j, int64_t count) RANKONE_LAMBDA {
      float* stored = data + (i * pitch) + j;
      Floats x = Floats::loadu(stored, count);
      if (merges) {
        const Floats factor =
            row_factors != nullptr ? Floats(row_factors[i]) : Floats::loadu(column_factors + j);
        x = at::vec::fmadd(x, factor, Floats::loadu(in_band(j)));
        x.store(stored, count);
      }
      x.store(in_band(j));
    };
    int64_t j = 0;
    if (i < height) {
      for (; j + kHalfWidth <= columns; j += kHalfWidth) move(j, kHalfWidth);
      for (; j < columns; j += kHalfWidth) move(j, columns - j);
    }
    for (; j < padded_columns; j += kHalfWidth) Floats(0).store(in_band(j));
  }
}

}  // namespace rankone::kernels::cpu::CPU_CAPABILITY
