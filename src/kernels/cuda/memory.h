#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstdint>

#include "kernels/passes.h"

// Loads and stores of a few neighbouring elements: 16 bytes at a time where the address allows it,
// and one by one at unaligned addresses and in tails.
namespace rankone::kernels::cuda {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Packet {
  T lanes[kCount];
};

template <class Wanted, class Stored>
RANKONE_INLINE bool is_aligned(const Stored* address) {
  return reinterpret_cast<uintptr_t>(address) % alignof(Wanted) == 0;
}

/// Lanes from `count` on are zero.
template <class T, int kCount, class Stored>
RANKONE_INLINE Packet<T, kCount> load(const Stored* from, int count) {
  using Whole = Packet<Stored, kCount>;
  Packet<T, kCount> packet;
  if (count == kCount && is_aligned<Whole>(from)) {
    const Whole whole = *reinterpret_cast<const Whole*>(from);
    RANKONE_UNROLL
    for (int i = 0; i < kCount; ++i) packet.lanes[i] = static_cast<T>(whole.lanes[i]);
  } else {
    RANKONE_UNROLL
    for (int i = 0; i < kCount; ++i) packet.lanes[i] = i < count ? static_cast<T>(from[i]) : T(0);
  }
  return packet;
}

template <class T, int kCount, class Stored>
RANKONE_INLINE void store(const Packet<T, kCount>& packet, Stored* to, int count) {
  using Whole = Packet<Stored, kCount>;
  if (count == kCount && is_aligned<Whole>(to)) {
    Whole whole;
    RANKONE_UNROLL
    for (int i = 0; i < kCount; ++i) whole.lanes[i] = static_cast<Stored>(packet.lanes[i]);
    *reinterpret_cast<Whole*>(to) = whole;
  } else {
    RANKONE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i < count) to[i] = static_cast<Stored>(packet.lanes[i]);
    }
  }
}

/// Calls `function` with the array under its stored type. The branch is the same for every thread.
template <class T, class Function>
RANKONE_INLINE void with_stored_type(const void* array, Dtype dtype, const Function& function) {
  void* data = const_cast<void*>(array);
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::Float32) return function(static_cast<float*>(data));
    if (dtype == Dtype::BFloat16) return function(static_cast<c10::BFloat16*>(data));
    if (dtype == Dtype::Float16) return function(static_cast<c10::Half*>(data));
  }
  function(static_cast<double*>(data));
}

}  // namespace rankone::kernels::cuda
