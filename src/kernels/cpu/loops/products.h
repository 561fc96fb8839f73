#pragma once

#include "kernels/cpu/loops/tiles.h"

// Register-tiled products on panels. An element's terms are always summed in the same order, so the
// result does not depend on how tiles are shared among threads.
namespace rankone::kernels::cpu::CPU_CAPABILITY {

#ifdef CPU_CAPABILITY_AVX512
inline constexpr int64_t kMostRowsInRegisters = 12;
inline constexpr int64_t kSliceBytes = 16384;
#else
inline constexpr int64_t kMostRowsInRegisters = 6;
inline constexpr int64_t kSliceBytes = 12288;
#endif

/// The terms summed at a time: a slice of each operand's panel fits L1 together.
template <class T>
inline constexpr int64_t kDepth = kSliceBytes / (kTile<T> * sizeof(T));

/// How an operand's elements are multiplied: here, each lane is one number.
struct Plain {
  template <class V>
  RANKONE_INLINE static V multiply_add(V a, V b, V sum) {
    return at::vec::fmadd(a, b, sum);
  }
};

/// out = alpha left^T right + beta addend, on one tile and one slice of the sum.
template <class T>
struct TileProduct {
  T* out;
  const T* left;
  const T* right;
  const T* addend;
  int64_t depth;
  T alpha, beta;
};

/// The sums of a tile's rows from kRow to kEnd. They are nested members, because compilers keep
/// an array of vectors on the stack.
template <class T, int64_t kRow, int64_t kEnd>
struct RowSums {
  using V = Vector<T>;
  V low{T(0)};
  V high{T(0)};
  RowSums<T, kRow + 1, kEnd> rest;

  template <class Function>
  RANKONE_INLINE void for_each(const Function& function) {
    function(kRow, low, high);
    if constexpr (kRow + 1 < kEnd) rest.for_each(function);
  }
};

template <class T, int64_t kEnd>
struct RowSums<T, kEnd, kEnd> {};

template <class Lanes, class T, class Sums>
RANKONE_INLINE void multiply_in_registers(const TileProduct<T>& tile, Sums& sums) {
  using V = Vector<T>;
  const T* left = tile.left;
  const T* right = tile.right;
  const T* const end = right + (tile.depth * kTile<T>);
  for (; right != end; left += 4 * kTile<T>, right += 4 * kTile<T>) {
    RANKONE_UNROLL
    for (int64_t k = 0; k < 4 * kTile<T>; k += kTile<T>) {
      const V right_low = V::loadu(right + k);
      const V right_high = V::loadu(right + k + kLanes<T>);
      sums.for_each([&](int64_t row, V& low, V& high) RANKONE_LAMBDA {
        const V factor(left[k + row]);
        low = Lanes::multiply_add(factor, right_low, low);
        high = Lanes::multiply_add(factor, right_high, high);
      });
    }
  }

  const V alpha(tile.alpha);
  const V beta(tile.beta);
  const bool adds = tile.beta != 0;
  const T* const addend = tile.addend;
  T* const out = tile.out;
  const auto finish = [&](V sum, int64_t offset) RANKONE_LAMBDA {
    const V base = adds ? beta * V::loadu(addend + offset) : V(0);
    at::vec::fmadd(alpha, sum, base).store(out + offset);
  };
  sums.for_each([&](int64_t row, V& low, V& high) RANKONE_LAMBDA {
    const int64_t offset = row * kTile<T>;
    finish(low, offset);
    finish(high, offset + kLanes<T>);
  });
}

/// Covers a tile with groups of rows that are as equal as they can be, such as 6, 5 and 5.
template <class T, int64_t kFirst = 0, class Function>
RANKONE_INLINE void for_each_row_group(const Function& function) {
  if constexpr (kFirst < kTile<T>) {
    constexpr int64_t kLeft = kTile<T> - kFirst;
    constexpr int64_t kRows = ceil_div(kLeft, ceil_div(kLeft, kMostRowsInRegisters));
    function(RowSums<T, kFirst, kFirst + kRows>{});
    for_each_row_group<T, kFirst + kRows>(function);
  }
}

template <class Lanes, class T>
__attribute__((noinline)) void multiply_tile(const TileProduct<T>& tile) {
  // The tile is needed only at the end, by when it will have arrived.
  constexpr int64_t kPerCacheLine = 64 / sizeof(T);
  for (int64_t i = 0; i < kTile<T> * kTile<T>; i += kPerCacheLine) {
    __builtin_prefetch(tile.addend + i);
  }
  for_each_row_group<T>([&](auto sums)
                            RANKONE_LAMBDA { multiply_in_registers<Lanes>(tile, sums); });
}

template <class Lanes, bool kUpperOnly, class T>
void multiply_tiles(const Product<T>& product, Range rows, Range columns) {
  for (int64_t k = 0; k < product.left.rows; k += kDepth<T>) {
    const int64_t depth = smaller(kDepth<T>, product.left.rows - k);
    for (int64_t j = columns.begin; j < columns.end; ++j) {
      const int64_t rows_end = kUpperOnly ? smaller(rows.end, j + 1) : rows.end;
      for (int64_t i = rows.begin; i < rows_end; ++i) {
        T* out = tile_at(product.out, i, j);
        multiply_tile<Lanes, T>({.out = out,
                                 .left = tile_at(product.left, k / kTile<T>, i),
                                 .right = tile_at(product.right, k / kTile<T>, j),
                                 .addend = k == 0 ? tile_at(product.addend, i, j) : out,
                                 .depth = depth,
                                 .alpha = product.alpha,
                                 .beta = k == 0 ? product.beta : T(1)});
      }
    }
  }
}

template <class T, class Lanes = Plain>
void symmetric_tiles(const Product<T>& product, Range rows, Range columns) {
  multiply_tiles<Lanes, true>(product, rows, columns);
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    for (int64_t j = columns.begin < i ? i : columns.begin; j < columns.end; ++j) {
      T* tile = tile_at(product.out, i, j);
      if (i != j) {
        transpose_tile(tile, kTile<T>, tile_at(product.out, j, i), kTile<T>);
        continue;
      }
      if (product.left.data == product.right.data) continue;  // Already exactly symmetric.
      alignas(64) T mirror[kTile<T> * kTile<T>];
      transpose_tile(tile, kTile<T>, mirror, kTile<T>);
      for (int64_t n = 0; n < kTile<T> * kTile<T>; ++n) tile[n] = (tile[n] + mirror[n]) / 2;
    }
  }
}

template <class T>
void multiply_rows(const Panels<T>& tall, const Panels<T>& square, T beta, Range rows, T* buffer) {
  const Panels<T> left{buffer, square.rows, rows.end - rows.begin};
  for (int64_t panel = 0; panel < tall.count; ++panel) {
    for (int64_t i = 0; i < left.count; ++i) {
      transpose_tile(tile_at(tall, rows.begin + i, panel), kTile<T>, tile_at(left, panel, i),
                     kTile<T>);
    }
  }
  const Panels<T> out{tile_at(tall, rows.begin, 0), tall.rows, tall.count};
  multiply_tiles<Plain, false, T>({out, left, square, out, 1, beta}, {0, left.count},
                                  {0, tall.count});
}

}  // namespace rankone::kernels::cpu::CPU_CAPABILITY
