#pragma once

#include "kernels/cpu/loops/integers.h"
#include "kernels/cpu/loops/words.h"

// The same integer products on AMX, which multiplies only bytes. With x = 256 high + low, for a
// signed high and an unsigned low, four products of bytes give the same 32 bits as one of int16.
// The instructions are written out, because a compiler flag would allow them everywhere.
namespace rankone::kernels::cpu::CPU_CAPABILITY::amx {

/// A register: 16 rows of 16 lanes, each of which is four bytes or one sum.
inline constexpr int64_t kSide = kHalfWidth;
inline constexpr int64_t kRegister = kSide * kSide;
inline constexpr int64_t kTermsInRegister = 4 * kSide;
/// Half a panel's columns as bytes: for each step along the terms, the highs and then the lows.
inline constexpr int64_t kStripSize = 2 * kRegister * IntegerLoops::kMostTerms / kTermsInRegister;
inline constexpr int64_t kMostPanels = IntegerLoops::kMostTerms / kWidth;

enum Register : uint8_t { Highs, Mixed, Lows, LeftHigh, LeftLow, RightHigh, RightLow };

/// Shapes the registers for as long as it lives. Other libraries' shapes are theirs to restore.
class Registers {
 public:
  Registers() {
    alignas(64) static constexpr Shapes kShapes{};
    asm volatile("ldtilecfg %0" : : "m"(kShapes));
  }
  ~Registers() { asm volatile("tilerelease"); }
  Registers(const Registers&) = delete;
  Registers& operator=(const Registers&) = delete;

 private:
  struct Shapes {
    uint8_t palette[16] = {1};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16};
  };
};

template <int kTo>
RANKONE_INLINE void load(const float* from) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(64L), "n"(kTo) : "memory");
}

template <int kFrom>
RANKONE_INLINE void move_out(float* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)\n\ttilezero %%tmm%c2"
               :
               : "r"(to), "r"(64L), "n"(kFrom)
               : "memory");
}

/// One step's terms, as Highs += hh', Mixed += hl' + lh' and Lows += ll'.
RANKONE_INLINE void add_products(const float* left, const float* right) {
  load<LeftHigh>(left);
  load<RightHigh>(right);
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0"
               :
               : "n"(Highs), "n"(LeftHigh), "n"(RightHigh));
  load<RightLow>(right + kRegister);
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Mixed), "n"(LeftHigh), "n"(RightLow));
  load<LeftLow>(left + kRegister);
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Mixed), "n"(LeftLow), "n"(RightHigh));
  asm volatile("tdpbuud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Lows), "n"(LeftLow), "n"(RightLow));
}

/// One step of half an integer panel as bytes. Terms past the panel's end are zeros.
RANKONE_INLINE void split_step(const float* pairs, int64_t terms, float* bytes) {
  RANKONE_UNROLL
  for (int64_t row = 0; row < kSide; ++row) {
    Bits highs{}, lows{};
    if (row < kSide / 2 || terms >= kTermsInRegister) {
      const Bits first = bits_of(Floats::loadu(pairs + (2 * row * kWidth)));
      const Bits second = bits_of(Floats::loadu(pairs + (((2 * row) + 1) * kWidth)));
      highs = ((first >> 8) & 0x00ff00ffU) | (second & ~0x00ff00ffU);
      lows = (first & 0x00ff00ffU) | ((second << 8) & ~0x00ff00ffU);
    }
    floats_of(highs).store(bytes + (row * kSide));
    floats_of(lows).store(bytes + kRegister + (row * kSide));
  }
}

/// An integer panel as two strips. A left operand's registers hold a column in each row.
template <bool kIsLeft>
void split_panel(const float* panel, int64_t terms, float* strips) {
  for (int64_t k = 0; k < terms; k += kTermsInRegister) {
    for (int64_t half = 0; half < 2; ++half) {
      const float* pairs = panel + (((k / 2) + 1) * kWidth) + (half * kSide);
      float* bytes = strips + (half * kStripSize) + (k / kTermsInRegister * 2 * kRegister);
      alignas(64) float upright[2 * kRegister];
      split_step(pairs, terms - k, kIsLeft ? upright : bytes);
      for (int64_t i = 0; kIsLeft && i < 2 * kRegister; i += kRegister) {
        at::vec::transpose_mxn<float, kSide, kSide>(upright + i, kSide, bytes + i, kSide);
      }
    }
  }
}

/// A quarter of a tile whose sums have left the registers, and still have to be scaled.
struct Quarter {
  RANKONE_INLINE void finish(Range rows, const float* sums, bool adds) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto part = [&](Register which) RANKONE_LAMBDA {
        return bits_of(Floats::loadu(sums + (which * kRegister) + (row * kSide)));
      };
      const Bits sum = (((part(Highs) << 8) + part(Mixed)) << 8) + part(Lows);
      float* const to = out + (row * kWidth);
      scaled_sum(floats_of(sum), units, Floats(row_units[row]),
                 adds ? Floats::loadu(to) : Floats(0))
          .store(to);
    }
  }

  Floats units;
  const float* row_units;
  float* out = nullptr;
};

inline void multiply(const IntegerProduct& product, Upcoming& first, Upcoming& second) {
  constexpr int64_t kMostSteps = IntegerLoops::kMostTerms / kTermsInRegister;
  const int64_t begin = product.panels.begin, end = product.panels.end;
  const int64_t steps = (product.terms + kTermsInRegister - 1) / kTermsInRegister;
  const bool adds = product.adds;
  alignas(64) float right[kMostPanels][2 * kStripSize], left[2 * kStripSize], sums[3 * kRegister];
  for (int64_t p = begin; p < end; ++p) {
    split_panel<false>(tile_at(product.right, 0, p), product.terms, right[p - begin]);
  }
  const Registers registers;
  // Each quarter is finished by the vector units while the next one is multiplied.
  Quarter last;
  const auto multiply_quarter = [&](const float* a, const float* b,
                                    const float* piece) RANKONE_LAMBDA {
    RANKONE_UNROLL
    for (int64_t step = 0; step < kMostSteps; ++step) {
      if (step < steps) add_products(a + (step * 2 * kRegister), b + (step * 2 * kRegister));
      const Range rows{step * kSide / kMostSteps, (step + 1) * kSide / kMostSteps};
      for (int64_t i = rows.begin; i < rows.end; ++i) __builtin_prefetch(piece + (i * kSide), 0, 2);
      if (last.out != nullptr) last.finish(rows, sums, adds);
    }
    move_out<Highs>(sums + (Highs * kRegister));
    move_out<Mixed>(sums + (Mixed * kRegister));
    move_out<Lows>(sums + (Lows * kRegister));
  };
  for (int64_t band = 0; band < product.bands_of(end - 1); ++band) {
    const float* const row_units = tile_at(product.left, 0, band);
    split_panel<true>(row_units, product.terms, left);
    for (int64_t p = begin; p < end; ++p) {
      for (int64_t quarter = 0; quarter < 4 && band < product.bands_of(p); ++quarter) {
        const int64_t row = quarter % 2, column = quarter / 2;
        multiply_quarter(left + (row * kStripSize), right[p - begin] + (column * kStripSize),
                         next_piece(first.pieces > 0 ? first : second, left));
        last = {
            Floats(product.alpha) * Floats::loadu(tile_at(product.right, 0, p) + (column * kSide)),
            row_units + (row * kSide),
            tile_at(product.out, band, p) + (row * kSide * kWidth) + (column * kSide)};
      }
    }
  }
  if (last.out != nullptr) last.finish({0, kSide}, sums, adds);
}

}  // namespace rankone::kernels::cpu::CPU_CAPABILITY::amx
