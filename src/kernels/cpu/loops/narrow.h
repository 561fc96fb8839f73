#pragma once

#include <cfloat>

#include "kernels/cpu/loops/words.h"
#include "kernels/rounding.h"

// Narrow arrays, widened and rounded at random in registers. An entry's noise depends only on its
// place in its tensor, so neither threads nor shards change it.
namespace rankone::kernels::cpu::CPU_CAPABILITY {

/// The low 16 bits of random_bits, for places that share their high half.
class WeightNoise {
 public:
  WeightNoise(uint64_t key, int64_t place)
      : places_(counting_from(static_cast<uint32_t>(place))),
        low_(static_cast<uint32_t>(key)),
        high_(static_cast<uint32_t>(key >> 32) + static_cast<uint32_t>(place >> 32)) {}

  static bool covers(int64_t place, int64_t count) {
    return place >> 32 == (place + count - 1) >> 32;
  }

  RANKONE_INLINE Bits next() {
    const Bits noise = mix(mix(places_ ^ low_) + high_) & kBFloat16DroppedBits;
    places_ += uint32_t{kHalfWidth};
    return noise;
  }

 private:
  Bits places_;
  uint32_t low_, high_;
};

/// cheap_noise, from a place on.
class MomentumNoise {
 public:
  MomentumNoise(uint64_t key, int64_t place)
      : x_((counting_from(static_cast<uint32_t>(place)) * kNoiseStride) +
           static_cast<uint32_t>(key)) {}

  RANKONE_INLINE Bits next() {
    const Bits noise = (x_ * (x_ + x_ + 1)) >> 16;
    x_ += uint32_t{kHalfWidth} * kNoiseStride;
    return noise;
  }

 private:
  Bits x_;
};

// GCC 12 takes the long way to change the width of its own vectors' lanes, hence the intrinsics.

RANKONE_INLINE Floats widen(Lanes<uint16_t> halves) {
#ifdef CPU_CAPABILITY_AVX512
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(__m256i(halves)), 16));
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(__m128i(halves)), 16));
#else
  return floats_of(__builtin_convertvector(halves, Bits) << 16);
#endif
}

RANKONE_INLINE Floats widen(Lanes<int8_t> bytes) {
#ifdef CPU_CAPABILITY_AVX512
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(__m128i(bytes)));
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(int64_t(bytes))));
#else
  return floats_of(Bits(__builtin_convertvector(bytes, Lanes<float>)));
#endif
}

/// Bits 16 and up of each lane, as many as fit a `Narrow`.
template <class Narrow>
RANKONE_INLINE void store_upper_bits(Bits bits, Narrow* to, int64_t count) {
#ifdef CPU_CAPABILITY_AVX2
  const __m256i gather = _mm256_set1_epi64x(sizeof(Narrow) == 2 ? 0x0f0e0b0a07060302 : 0x0e0a0602);
  const __m256i halves = _mm256_shuffle_epi8(__m256i(bits), gather);
  const __m128i low = _mm256_castsi256_si128(halves), high = _mm256_extracti128_si256(halves, 1);
  const __m128i narrow =
      sizeof(Narrow) == 2 ? _mm_unpacklo_epi64(low, high) : _mm_unpacklo_epi32(low, high);
#else
  const auto narrow = __builtin_convertvector(bits >> 16, Lanes<Narrow>);
#endif
  memcpy(to, &narrow, count * sizeof(Narrow));
}

/// The hardware's own fetching stops at the end of each page.
RANKONE_INLINE void fetch_ahead(const void* address) {
  __builtin_prefetch(static_cast<const char*>(address) + 2048, 0, 2);
}

/// An array in the dtype of the arithmetic.
template <class T>
struct PlainArray {
  T* data;

  RANKONE_INLINE Vector<T> load(int64_t i, int64_t count) const {
    return Vector<T>::loadu(data + i, count);
  }
  RANKONE_INLINE void store(Vector<T> x, int64_t i, int64_t count) const {
    x.store(data + i, count);
  }
};

/// Its vectors are to be stored once each, in order. It rounds as round_randomly does.
template <class Noise>
struct BFloat16Array {
  uint16_t* data;
  Noise noise;

  RANKONE_INLINE Floats load(int64_t i, int64_t count) const {
    return widen(load_lanes(data + i, count));
  }
  RANKONE_INLINE void store(Floats x, int64_t i, int64_t count) {
    // Noise could carry a NaN into a number.
    const Bits is_number = bits_of(x == x);  // NOLINT(misc-redundant-expression)
    store_upper_bits(bits_of(x) + (noise.next() & is_number), data + i, count);
  }
};

/// Widens int8 momentum. The elements may begin and end anywhere in their runs.
inline void load_int8(const Block& block, int64_t scale_run, Run elements, float* values) {
  const int8_t* const stored = static_cast<const int8_t*>(block.momentum) + elements.offset;
  int64_t index = elements.offset / scale_run;
  for (int64_t begin = 0; begin < elements.count; ++index) {
    const int64_t end = smaller(elements.count, ((index + 1) * scale_run) - elements.offset);
    const Floats scale(block.momentum_scales[index]);
    for_each_vector(end - begin, [&](int64_t i, int64_t count) RANKONE_LAMBDA {
      fetch_ahead(stored + begin + i);
      (widen(load_lanes(stored + begin + i, count)) * scale)
          .store(values + begin + i, static_cast<int>(count));
    });
    begin = end;
  }
}

/// Under Adam, int8 holds m / sqrt(v), or 0 where that is not finite. This turns values from that
/// form, or into it.
template <bool kInto>
void convert_adam_ratios(float* values, const float* second_moment, int64_t length) {
  for_each_vector(length, [&](int64_t i, int64_t count) RANKONE_LAMBDA {
    const Floats x = Floats::loadu(values + i, count);
    const Floats root =
        at::vec::clamp_max(Floats::loadu(second_moment + i, count).sqrt(), Floats(1e20F));
    const Floats ratio = x / root;
    (kInto ? ratio & (ratio.abs() <= Floats(FLT_MAX)) : x * root)
        .store(values + i, static_cast<int>(count));
  });
}

/// Compared as integers, among which a NaN is the largest.
RANKONE_INLINE float largest_magnitude(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int32_t magnitude = reinterpret_bits<int32_t>(values[i]) & INT32_MAX;
    largest = magnitude > largest ? magnitude : largest;
  }
  return reinterpret_bits<float>(largest);
}

/// Rounds whole runs to int8 under new scales. A NaN or an infinity lives on in its scale.
inline void store_int8(const Block& block, int64_t scale_run, Run elements, const float* values,
                       uint64_t key) {
  // In fixed point, with 16 bits below the unit for the noise to carry out of.
  constexpr float kUnit = 0x1p16F;
  const Floats most(kLargestInt8 * kUnit);
  int8_t* const stored = static_cast<int8_t*>(block.momentum) + elements.offset;
  float* scale = block.momentum_scales + (elements.offset / scale_run);
  for (int64_t begin = 0; begin < elements.count; begin += scale_run, ++scale) {
    *scale = largest_magnitude(values + begin, scale_run) / kLargestInt8;
    if (!(*scale >= FLT_MIN && *scale <= FLT_MAX)) {
      memset(stored + begin, 0, scale_run);
      continue;
    }
    const Floats inverse(1 / *scale);
    MomentumNoise noise(key, elements.offset + elements.place_shift + begin);
    for_each_vector(scale_run, [&](int64_t i, int64_t count) RANKONE_LAMBDA {
      const Floats x = Floats::loadu(values + begin + i, count) * inverse * Floats(kUnit);
      const auto fixed = Lanes<float>(bits_of(at::vec::clamp(x.round(), most.neg(), most)));
      store_upper_bits(Bits(__builtin_convertvector(fixed, Lanes<int32_t>)) + noise.next(),
                       stored + begin + i, count);
    });
  }
}

}  // namespace rankone::kernels::cpu::CPU_CAPABILITY
