#pragma once

#include "kernels/cpu/loops/tiles.h"

// The in-place Walsh-Hadamard transform down the rows of a panel.
namespace rankone::kernels::cpu::CPU_CAPABILITY {

template <class T>
struct Window {
  T* rows;
  const T* signs;
  Span<const T>* ahead;  ///< What is left to fetch of the next panel.
};

/// The round with the signs is the one on neighbouring rows.
template <int kRadix, Signs kSigns, class T>
void butterfly_round(const Window<T>& window, int64_t first, int64_t length, int64_t stride) {
  using V = Vector<T>;
  const int64_t gap = (kSigns == Signs::Never ? stride : 1) * kTile<T>;
  // A panel takes four rounds or more, so this keeps pace with them.
  constexpr int64_t kLine = 64 / sizeof(T);
  constexpr int64_t kFetched = kRadix * kTile<T> / 4;
  auto [next, last] = *window.ahead;
  const T* signs = window.signs + first;
  T* const end = window.rows + ((first + length) * kTile<T>);
  for (T* group = window.rows + (first * kTile<T>); group != end; group += kRadix * gap) {
    for (T* row = group; row != group + gap; row += kTile<T>) {
      if (next < last) {
        for (int64_t i = 0; i < kFetched; i += kLine) __builtin_prefetch(next + i, 0, 2);
        next += kFetched;
      }
      RANKONE_UNROLL
      for (int64_t half = 0; half < kTile<T>; half += kLanes<T>) {
        V values[kRadix];
        RANKONE_UNROLL
        for (int i = 0; i < kRadix; ++i) {
          values[i] = V::loadu(row + half + (i * gap));
          if constexpr (kSigns == Signs::Before) values[i] = values[i] * V(signs[i]);
        }
        butterflies_on_all_ports<kRadix>(values);
        RANKONE_UNROLL
        for (int i = 0; i < kRadix; ++i) {
          if constexpr (kSigns == Signs::After) values[i] = values[i] * V(signs[i]);
          values[i].store(row + half + (i * gap));
        }
      }
    }
    if constexpr (kSigns != Signs::Never) signs += kRadix;
  }
  window.ahead->begin = next;
}

template <Signs kSigns, class T>
RANKONE_INLINE void widest_round(const Window<T>& window, int64_t first, int64_t length,
                                 int64_t stride) {
  const int64_t radix = length / stride;
  if (radix >= 8) butterfly_round<8, kSigns>(window, first, length, stride);
  if (radix == 4) butterfly_round<4, kSigns>(window, first, length, stride);
  if (radix == 2) butterfly_round<2, kSigns>(window, first, length, stride);
}

/// Depth first, down to rows that fit L1. The rounds commute, so the inverse takes them in another
/// order to end on the one with the signs.
template <Signs kSigns, class T>
void transform(const Window<T>& window, int64_t first, int64_t length) {
  constexpr int64_t kRowsInL1 = 16384 / (kTile<T> * sizeof(T));
  if (length <= kRowsInL1) {
    if constexpr (kSigns == Signs::Before) widest_round<kSigns>(window, first, length, 1);
    for (int64_t stride = 8; stride < length; stride *= 8) {
      widest_round<Signs::Never>(window, first, length, stride);
    }
    if constexpr (kSigns == Signs::After) widest_round<kSigns>(window, first, length, 1);
    return;
  }
  const int64_t part = length / 8;
  if constexpr (kSigns == Signs::After) widest_round<Signs::Never>(window, first, length, part);
  for (int64_t i = 0; i < length; i += part) transform<kSigns>(window, first + i, part);
  if constexpr (kSigns == Signs::Before) widest_round<Signs::Never>(window, first, length, part);
}

template <Signs kSigns, class T>
void transform_window(T* panel, const HadamardWindows& windows, const T* signs, int index,
                      Span<const T>& ahead) {
  const Window<T> window{panel + (windows.start(index) * kTile<T>),
                         signs + (index * windows.length), &ahead};
  transform<kSigns>(window, 0, windows.length);
}

template <class T>
void hadamard_forward(T* panel, const HadamardWindows& windows, const T* signs, T* squares,
                      Span<const T> ahead) {
  using V = Vector<T>;
  for (int index = 0; index < windows.count; ++index) {
    transform_window<Signs::Before>(panel, windows, signs, index, ahead);
  }
  for (int64_t first = 0; first < windows.size; first += kLanes<T>) {
    alignas(64) T by_row[kLanes<T> * kLanes<T>], by_lane[kLanes<T> * kLanes<T>];
    for (int64_t i = 0; i < kLanes<T>; ++i) {
      const T* row = panel + ((first + i) * kTile<T>);
      const V low = V::loadu(row), high = V::loadu(row + kLanes<T>);
      at::vec::fmadd(low, low, high * high).store(by_row + (i * kLanes<T>));
    }
    transpose_corner(by_row, kLanes<T>, by_lane, kLanes<T>, kLanes<T>, kLanes<T>);
    V sum(0);
    for (int64_t i = 0; i < kLanes<T>; ++i) sum = sum + V::loadu(by_lane + (i * kLanes<T>));
    sum.store(squares + first);
  }
}

template <class T>
void hadamard_back(T* panel, const HadamardWindows& windows, const T* signs, const T* factors,
                   Span<const T> ahead) {
  for (int64_t row = 0; row < windows.size; ++row) {
    const Vector<T> factor(factors[row]);
    for (int64_t j = row * kTile<T>; j < (row + 1) * kTile<T>; j += kLanes<T>) {
      (Vector<T>::loadu(panel + j) * factor).store(panel + j);
    }
  }
  for (int index = windows.count - 1; index >= 0; --index) {
    transform_window<Signs::After>(panel, windows, signs, index, ahead);
  }
}

template <class T>
void row_norms(const Panels<T>& panels, int64_t band, T* norms) {
  using V = Vector<T>;
  SquareSum<V> sums[kTile<T>];
  for (auto& sum : sums) sum = SquareSum<V>::zero();
  for (int64_t panel = 0; panel < panels.count; ++panel) {
    const T* tile = tile_at(panels, band, panel);
    const T* later = tile_at(panels, band, smaller(panel + 2, panels.count - 1));
    for (int64_t row = 0; row < kTile<T>; ++row) {
      __builtin_prefetch(later + (row * kTile<T>));
      SquareSum<V> sum = sums[row];
      sum.template add_square<T>(V::loadu(tile + (row * kTile<T>)));
      sum.template add_square<T>(V::loadu(tile + (row * kTile<T>)+kLanes<T>));
      sums[row] = sum;
    }
  }
  for (int64_t row = 0; row < kTile<T>; ++row) {
    auto total = SquareSum<T>::zero();
    add_lanes(sums[row], total);
    norms[row] = norm_of(total);
  }
}

}  // namespace rankone::kernels::cpu::CPU_CAPABILITY
