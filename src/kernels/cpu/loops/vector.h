#pragma once

#include <ATen/cpu/vec/vec.h>

#include "kernels/cpu/isa.h"

namespace rankone::kernels {

template <class T>
struct Math<at::vec::Vectorized<T>> {
  using V = at::vec::Vectorized<T>;
  RANKONE_INLINE static V multiply_add(V a, V b, V c) { return at::vec::fmadd(a, b, c); }
  RANKONE_INLINE static V root(V x) { return x.sqrt(); }
  RANKONE_INLINE static V unless_negative(V x, V test) { return V::blendv(x, V(0), test < V(0)); }
  RANKONE_INLINE static V sign(V x) { return V::blendv(x, (x & V(-0.0)) | V(1), x.abs() > V(0)); }
};

}  // namespace rankone::kernels

// Each ISA's loops have a namespace of their own, which keeps the linker from mixing them.
namespace rankone::kernels::cpu::CPU_CAPABILITY {

template <class T>
using Vector = at::vec::Vectorized<T>;

template <class T>
inline constexpr int64_t kLanes = Vector<T>::size();

/// The side of a tile and the width of a panel: two vectors.
template <class T>
inline constexpr int64_t kTile = 2 * kLanes<T>;

using Floats = Vector<float>;
inline constexpr int64_t kWidth = kTile<float>;
inline constexpr int64_t kHalfWidth = kLanes<float>;

template <class T>
RANKONE_INLINE T* tile_at(const Panels<T>& panels, int64_t tile_row, int64_t panel) {
  return panels.data + (((panel * panels.rows) + (tile_row * kTile<T>)) * kTile<T>);
}

/// kernels::butterflies, with each sum as a multiply-add, which gives the same bits. Some cores add
/// and multiply on separate ports, and this keeps both busy.
template <int kRadix, class T>
RANKONE_INLINE void butterflies_on_all_ports(Vector<T>* values) {
  RANKONE_UNROLL
  for (int half = 1; half < kRadix; half *= 2) {
    RANKONE_UNROLL
    for (int i = 0; i < kRadix; ++i) {
      if ((i & half) == 0) {
        const Vector<T> low = values[i];
        values[i] = at::vec::fmadd(values[i + half], Vector<T>(1), low);
        values[i + half] = low - values[i + half];
      }
    }
  }
}

template <class T, class Total>
RANKONE_INLINE void add_lanes(const SquareSum<Vector<T>>& lanes, SquareSum<Total>& total) {
  T stretched[kLanes<T>], plain[kLanes<T>], shrunk[kLanes<T>];
  lanes.stretched.store(stretched);
  lanes.plain.store(plain);
  lanes.shrunk.store(shrunk);
  for (int64_t lane = 0; lane < kLanes<T>; ++lane) {
    total.add(SquareSum<T>{stretched[lane], plain[lane], shrunk[lane]});
  }
}

}  // namespace rankone::kernels::cpu::CPU_CAPABILITY
