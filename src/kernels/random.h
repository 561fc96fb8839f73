#pragma once

#include <cstdint>

#include "kernels/inline.h"

// The counter-based generator. Its output is part of the checkpoint format: never change it.
namespace rankone::kernels {

/// A bijective hash: xor-shift, multiply, xor-shift, multiply, xor-shift.
template <class Word>
struct Mixer;

/// The finalizer of SplitMix64 (Steele, Lea and Flood).
template <>
struct Mixer<uint64_t> {
  static constexpr int kShift1 = 30, kShift2 = 27, kShift3 = 31;
  static constexpr uint64_t kFactor1 = 0xbf58476d1ce4e5b9, kFactor2 = 0x94d049bb133111eb;
};

/// Chris Wellons's lowbias32 constants. Every SIMD set multiplies 32-bit lanes.
template <>
struct Mixer<uint32_t> {
  static constexpr int kShift1 = 16, kShift2 = 15, kShift3 = 16;
  static constexpr uint32_t kFactor1 = 0x7feb352d, kFactor2 = 0x846ca68b;
};

template <class Word>
RANKONE_INLINE constexpr Word mix(Word x) {
  using M = Mixer<Word>;
  x = (x ^ (x >> M::kShift1)) * M::kFactor1;
  x = (x ^ (x >> M::kShift2)) * M::kFactor2;
  return x ^ (x >> M::kShift3);
}

enum class Purpose : uint8_t { Basis = 1, Rounding = 2, Momentum = 3 };

/// Names a sequence of keys, one a step. It has 62 bits, so that adding a step fits an int64.
RANKONE_INLINE constexpr int64_t stream_of(Purpose purpose, int64_t seed, int64_t index,
                                           int64_t block) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  uint64_t hash = mix((static_cast<uint64_t>(purpose) * kOdd) + static_cast<uint64_t>(seed));
  hash = mix(hash + kOdd + static_cast<uint64_t>(index));
  hash = mix(hash + kOdd + static_cast<uint64_t>(block));
  return static_cast<int64_t>(hash >> 2);
}

RANKONE_INLINE constexpr uint64_t key_of(int64_t stream, int64_t step) {
  return mix(static_cast<uint64_t>(stream) + static_cast<uint64_t>(step));
}

/// 32 random bits for the counter with these halves.
RANKONE_INLINE constexpr uint32_t random_bits(uint64_t key, uint32_t low, uint32_t high) {
  return mix(mix(low ^ static_cast<uint32_t>(key)) + static_cast<uint32_t>(key >> 32) + high);
}

}  // namespace rankone::kernels
