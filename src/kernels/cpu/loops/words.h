#pragma once

#include <cstring>

#include "kernels/cpu/loops/vector.h"
#include "kernels/random.h"

// The bits of a vector of floats, in the compiler's own vectors, which every ISA has.
namespace rankone::kernels::cpu::CPU_CAPABILITY {

template <class T>
struct LanesOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias
  typedef T Type __attribute__((vector_size(kHalfWidth * sizeof(T))));
};
template <class T>
using Lanes = typename LanesOf<T>::Type;
using Bits = Lanes<uint32_t>;

/// The first `count` lanes from memory, and zeros.
template <class T>
RANKONE_INLINE Lanes<T> load_lanes(const T* from, int64_t count = kHalfWidth) {
  Lanes<T> lanes{};
  memcpy(&lanes, from, count * sizeof(T));
  return lanes;
}

RANKONE_INLINE Bits bits_of(Floats x) {
  Bits bits;
  x.store(&bits);
  return bits;
}

RANKONE_INLINE Floats floats_of(Bits bits) { return Floats::loadu(&bits); }

/// first, first + 1 and so on.
RANKONE_INLINE Bits counting_from(uint32_t first) {
  static constexpr uint32_t kCounts[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_lanes(kCounts) + first;
}

template <class Function>
RANKONE_INLINE void for_each_vector(int64_t size, const Function& function) {
  int64_t i = 0;
  for (; i + kHalfWidth <= size; i += kHalfWidth) function(i, kHalfWidth);
  if (i < size) function(i, size - i);
}

}  // namespace rankone::kernels::cpu::CPU_CAPABILITY

template <>
struct rankone::kernels::Mixer<rankone::kernels::cpu::CPU_CAPABILITY::Bits> : Mixer<uint32_t> {};
