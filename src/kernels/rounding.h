#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/inline.h"
#include "kernels/passes.h"
#include "kernels/random.h"

namespace rankone::kernels {

/// The low bits of a float32 that each narrow format drops.
inline constexpr uint32_t kBFloat16DroppedBits = 0xffff;
inline constexpr uint32_t kFloat16DroppedBits = 0x1fff;
inline constexpr float kFloat16SmallestNormal = 0x1p-14F;

/// Spreads an entry's place over 32 bits, for `cheap_noise`.
inline constexpr uint32_t kNoiseStride = 0x9e3779b1;

/// 16 bits of noise from x = key + place * kNoiseStride. It is uniform over keys, since
/// x (2x + 1) permutes the 32-bit integers, and the square keeps neighbours uncorrelated.
RANKONE_INLINE constexpr uint32_t cheap_noise(uint32_t x) { return (x * ((2 * x) + 1)) >> 16; }

/// The magnitude that int8 momentum gives to the largest entry of a run.
inline constexpr int kLargestInt8 = 127;

template <class To, class From>
RANKONE_INLINE To reinterpret_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

/// Rounds to one of the two neighbours that keep none of `kDropped`, so that the mean is `x`.
/// It selects with masks because compilers will not vectorize branches on floats.
template <uint32_t kDropped>
RANKONE_INLINE float round_randomly(float x, uint32_t random) {
  constexpr uint32_t kSign = 0x80000000, kInfinity = 0x7f800000, kFloat16Normal = 0x38800000;
  const auto bits = reinterpret_bits<uint32_t>(x);
  const uint32_t magnitude = bits & ~kSign;
  // Noise could carry a NaN into a number.
  const uint32_t dropped = magnitude < kInfinity ? kDropped : 0;
  if constexpr (kDropped == kBFloat16DroppedBits) {
    return reinterpret_bits<float>((bits + (random & dropped)) & ~dropped);
  } else {
    // float16's subnormals have the spacing of its lowest binade, so round them there.
    const auto lift =
        reinterpret_bits<float>(magnitude < kFloat16Normal ? (bits & kSign) | kFloat16Normal : 0);
    const auto lifted = reinterpret_bits<uint32_t>(x + lift);
    return reinterpret_bits<float>((lifted + (random & dropped)) & ~dropped) - lift;
  }
}

/// Rounds `count` values whose places in their tensor start at `first`.
template <uint32_t kDropped>
RANKONE_INLINE void round_run(float* values, int count, uint64_t key, int64_t first) {
  const auto first_low = static_cast<uint32_t>(first);
  const auto first_high = static_cast<uint32_t>(first >> 32);
  for (int i = 0; i < count; ++i) {
    const uint32_t low = first_low + static_cast<uint32_t>(i);
    const uint32_t high = first_high + (low < first_low ? 1 : 0);
    values[i] = round_randomly<kDropped>(values[i], random_bits(key, low, high));
  }
}

/// Leaves narrow weights on values that their dtype holds, unless they are to round to nearest.
RANKONE_INLINE void round_weights(float* values, int count, const PassArguments& arguments,
                                  uint64_t key, int64_t first) {
  if (!arguments.stochastic_rounding) return;
  if (arguments.weight_dtype == Dtype::BFloat16) {
    round_run<kBFloat16DroppedBits>(values, count, key, first);
  } else if (arguments.weight_dtype == Dtype::Float16) {
    round_run<kFloat16DroppedBits>(values, count, key, first);
  }
}

}  // namespace rankone::kernels
