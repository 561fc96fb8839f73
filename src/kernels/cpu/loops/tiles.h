#pragma once

#include "kernels/cpu/loops/vector.h"

// Moves square tiles between layouts.
namespace rankone::kernels::cpu::CPU_CAPABILITY {

template <class T>
RANKONE_INLINE void transpose_tile(const T* from, int64_t from_pitch, T* to, int64_t to_pitch) {
  for (int64_t i = 0; i < kTile<T>; i += kLanes<T>) {
    for (int64_t j = 0; j < kTile<T>; j += kLanes<T>) {
      at::vec::transpose_mxn<T, kLanes<T>, kLanes<T>>(from + (i * from_pitch) + j, from_pitch,
                                                      to + (j * to_pitch) + i, to_pitch);
    }
  }
}

/// Transposes at most a vector's width of rows and of columns.
template <class T>
RANKONE_INLINE void transpose_corner(const T* from, int64_t from_pitch, T* to, int64_t to_pitch,
                                     int64_t rows, int64_t columns) {
  constexpr int64_t kSide = kLanes<T>;
  if (rows == kSide && columns == kSide) {
    return at::vec::transpose_mxn<T, kSide, kSide>(from, from_pitch, to, to_pitch);
  }
  alignas(64) T before[kSide * kSide], after[kSide * kSide];
  for (int64_t i = 0; i < kSide; ++i) {
    (i < rows ? Vector<T>::loadu(from + (i * from_pitch), columns) : Vector<T>(0))
        .store(before + (i * kSide));
  }
  at::vec::transpose_mxn<T, kSide, kSide>(before, kSide, after, kSide);
  for (int64_t i = 0; i < columns; ++i) {
    Vector<T>::loadu(after + (i * kSide)).store(to + (i * to_pitch), rows);
  }
}

template <class T>
RANKONE_INLINE void copy_tile(const T* from, int64_t from_pitch, T* to, int64_t to_pitch) {
  for (int64_t i = 0; i < kTile<T>; ++i) {
    for (int64_t j = 0; j < kTile<T>; j += kLanes<T>) {
      Vector<T>::loadu(from + (i * from_pitch) + j).store(to + (i * to_pitch) + j);
    }
  }
}

/// A tile that the matrix covers only in its first `rows` by `columns` stored elements.
template <bool kPack, class T>
void move_edge_tile(T* stored, int64_t pitch, int64_t rows, int64_t columns, bool transposed,
                    T* tile) {
  if constexpr (kPack) memset(tile, 0, sizeof(T) * kTile<T> * kTile<T>);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      T& in_tile = transposed ? tile[(j * kTile<T>)+i] : tile[(i * kTile<T>)+j];
      if constexpr (kPack) {
        in_tile = stored[(i * pitch) + j];
      } else {
        stored[(i * pitch) + j] = in_tile;
      }
    }
  }
}

template <bool kPack, class T>
void move_band(const Band<T>& band, const Panels<T>& panels) {
  const auto [data, index, rows, pitch, transposed] = band;
  // The hardware does not foresee the jump from panel to panel.
  constexpr int64_t kAhead = 3;
  for (int64_t along = 0; along * kTile<T> < pitch; ++along) {
    const int64_t columns = smaller(kTile<T>, pitch - (along * kTile<T>));
    T* stored = data + (along * kTile<T>);
    T* tile = transposed ? tile_at(panels, along, index) : tile_at(panels, index, along);
    if (rows < kTile<T> || columns < kTile<T>) {
      move_edge_tile<kPack>(stored, pitch, rows, columns, transposed, tile);
      continue;
    }
    if (!transposed && along + kAhead < panels.count) {
      const T* next = tile_at(panels, index, along + kAhead);
      for (int64_t i = 0; i < kTile<T> * kTile<T>; i += 64 / sizeof(T))
        __builtin_prefetch(next + i, 0, 2);
    }
    const T* from = kPack ? stored : tile;
    T* to = kPack ? tile : stored;
    const int64_t from_pitch = kPack ? pitch : kTile<T>;
    const int64_t to_pitch = kPack ? kTile<T> : pitch;
    if (transposed) {
      transpose_tile(from, from_pitch, to, to_pitch);
    } else {
      copy_tile(from, from_pitch, to, to_pitch);
    }
  }
}

}  // namespace rankone::kernels::cpu::CPU_CAPABILITY
