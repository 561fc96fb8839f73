#pragma once

#include "kernels/cpu/loops/words.h"

// The Walsh-Hadamard transform along contiguous floats, for AVX2 and AVX-512.
namespace rankone::kernels::cpu::CPU_CAPABILITY {

/// The rounds among one vector's lanes. In each, a lane adds itself to its partner or subtracts.
RANKONE_INLINE Floats lane_butterflies(Floats x) {
  static constexpr float kSigns[4][16] = {{1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1},
                                          {1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1},
                                          {1, 1, 1, 1, -1, -1, -1, -1, 1, 1, 1, 1, -1, -1, -1, -1},
                                          {1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1, -1}};
  const auto round = [&](int index, Floats partners) RANKONE_LAMBDA {
    x = at::vec::fmadd(x, Floats::loadu(kSigns[index]), partners);
  };
#ifdef CPU_CAPABILITY_AVX512
  round(0, _mm512_permute_ps(x, 0xb1));
  round(1, _mm512_permute_ps(x, 0x4e));
  round(2, _mm512_shuffle_f32x4(x, x, 0xb1));
  round(3, _mm512_shuffle_f32x4(x, x, 0x4e));
#else
  round(0, _mm256_permute_ps(x, 0xb1));
  round(1, _mm256_permute_ps(x, 0x4e));
  round(2, _mm256_permute2f128_ps(x, x, 1));
#endif
  return x;
}

/// The round with the signs is also the one among lanes.
template <int kRadix, Signs kSigns>
void line_round(float* window, int64_t length, int64_t gap, const float* signs, Streams& streams) {
  // In proportion to a round's time, so that the fetches end with the transform.
  constexpr int64_t kFetched = kRadix * sizeof(Floats) * (kSigns == Signs::Never ? 3 : 6) / 16;
  Streams ahead = streams;
  for (int64_t group = 0; group < length; group += kRadix * gap) {
    for (int64_t offset = group; offset < group + gap; offset += kHalfWidth) {
      if (ahead.done < ahead.bytes) {
        for (int64_t line = 0; line < kFetched; line += 64) {
          for (const void* start : ahead.starts) {
            __builtin_prefetch(static_cast<const char*>(start) + ahead.done + line, 0, 2);
          }
        }
        ahead.done += kFetched;
      }
      Floats values[kRadix];
      RANKONE_UNROLL
      for (int i = 0; i < kRadix; ++i) {
        Floats x = Floats::loadu(window + offset + (i * gap));
        if constexpr (kSigns == Signs::Before) x = x * Floats::loadu(signs + offset + (i * gap));
        values[i] = kSigns == Signs::Never ? x : lane_butterflies(x);
      }
      kSigns == Signs::Never ? butterflies_on_all_ports<kRadix>(values)
                             : butterflies<kRadix>(values);
      RANKONE_UNROLL
      for (int i = 0; i < kRadix; ++i) {
        Floats x = values[i];
        if constexpr (kSigns == Signs::After) x = x * Floats::loadu(signs + offset + (i * gap));
        x.store(window + offset + (i * gap));
      }
    }
  }
  streams.done = ahead.done;
}

template <Signs kSigns>
void transform_line(float* line, const HadamardWindows& windows, int index, const float* signs,
                    Streams& streams) {
  const int64_t length = windows.length;
  float* const window = line + windows.start(index);
  signs += index * length;
  if constexpr (kSigns == Signs::Before)
    line_round<8, kSigns>(window, length, kHalfWidth, signs, streams);
  for (int64_t gap = 8 * kHalfWidth; gap < length; gap *= 8) {
    if (length >= 8 * gap) line_round<8, Signs::Never>(window, length, gap, nullptr, streams);
    if (length == 4 * gap) line_round<4, Signs::Never>(window, length, gap, nullptr, streams);
    if (length == 2 * gap) line_round<2, Signs::Never>(window, length, gap, nullptr, streams);
  }
  if constexpr (kSigns == Signs::After)
    line_round<8, kSigns>(window, length, kHalfWidth, signs, streams);
}

inline void line_forward(float* line, const HadamardWindows& windows, const float* signs,
                         float* squares, Streams& streams) {
  for (int index = 0; index < windows.count; ++index) {
    transform_line<Signs::Before>(line, windows, index, signs, streams);
  }
  for_each_vector(windows.size, [&](int64_t i, int64_t count) RANKONE_LAMBDA {
    const Floats x = Floats::loadu(line + i, count);
    at::vec::fmadd(x, x, Floats::loadu(squares + i, count)).store(squares + i, count);
  });
}

inline void line_back(const float* line, const HadamardWindows& windows, const float* signs,
                      const float* factors, float* out, Streams& streams) {
  for_each_vector(windows.size, [&](int64_t i, int64_t count) RANKONE_LAMBDA {
    (Floats::loadu(line + i, count) * Floats::loadu(factors + i, count)).store(out + i, count);
  });
  for (int index = windows.count - 1; index >= 0; --index) {
    transform_line<Signs::After>(out, windows, index, signs, streams);
  }
}

inline void column_norms(const float* first, int64_t rows, int64_t columns, int64_t pitch,
                         float* norms) {
  for_each_vector(columns, [&](int64_t j, int64_t count) RANKONE_LAMBDA {
    auto sum = SquareSum<Floats>::zero();
    for (int64_t i = 0; i < rows; ++i) {
      __builtin_prefetch(first + (smaller(i + 16, rows - 1) * pitch) + j);
      sum.add_square<float>(Floats::loadu(first + (i * pitch) + j, count));
    }
    float stretched[kHalfWidth], plain[kHalfWidth], shrunk[kHalfWidth];
    sum.stretched.store(stretched);
    sum.plain.store(plain);
    sum.shrunk.store(shrunk);
    for (int64_t lane = 0; lane < count; ++lane) {
      norms[j + lane] = norm_of(SquareSum<float>{stretched[lane], plain[lane], shrunk[lane]});
    }
  });
}

}  // namespace rankone::kernels::cpu::CPU_CAPABILITY
