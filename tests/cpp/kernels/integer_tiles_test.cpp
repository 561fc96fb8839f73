#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "kernels/cpu/isa.h"
#include "kernels/random.h"

namespace rankone::kernels::cpu {
namespace {

constexpr int64_t kTerms = IntegerLoops::kMostTerms;

/// Columns that are noise, constant, two equal spikes or one: the last three reach the limits.
std::vector<float> hard_panels(int64_t width, int64_t count) {
  std::vector<float> panel(count * kTerms * width);
  for (int64_t i = 0; i < std::ssize(panel); ++i) {
    const int64_t row = i / width % kTerms, column = i % width;
    const float noise = (static_cast<float>(random_bits(1, i, 0) >> 16) / 32768) - 1;
    const float kinds[] = {noise, -1, row == 0 || row == width / 2 ? -3.0F : 0,
                           row == 5 ? 1e-9F : 0};
    panel[i] = kinds[column % 4] * static_cast<float>(column + 1);
  }
  return panel;
}

/// The Gram matrix of the panels' first terms, as twice itself less itself, in two calls each.
std::vector<float> gram(IntegerLoops::Multiply multiply, const std::vector<float>& panels,
                        int64_t terms, int64_t count, bool upper_only = false) {
  const int64_t width = current_isa().float32.panel_width, rows = (terms / 2) + 1;
  std::vector<float> integers(count * rows * width), out(count * count * width * width, 7);
  for (int64_t p = 0; p < count; ++p) {
    current_isa().integers.quantize_columns(&panels[p * kTerms * width], terms,
                                            &integers[p * rows * width]);
  }
  const Panels<float> operand{integers.data(), rows, count},
      result{out.data(), count * width, count};
  Upcoming none;
  for (const Range some : {Range{0, count / 2}, Range{count / 2, count}}) {
    multiply({result, operand, operand, some, terms, 2, false, upper_only}, none, none);
    multiply({result, operand, operand, some, terms, -1, true, upper_only}, none, none);
  }
  return out;
}

TEST(IntegerTiles, NoSumOverflows) {
  if (!current_isa().has_fast_products) GTEST_SKIP() << "needs AVX2";
  const IntegerLoops& loops = current_isa().integers;
  const int64_t width = current_isa().float32.panel_width;
  const std::vector<float> panel = hard_panels(width, 1);
  const std::vector<float> plain = gram(loops.multiply, panel, kTerms, 1);
  const auto exact = [&](int64_t i, int64_t j) {
    double sum = 0;
    for (int64_t k = 0; k < kTerms; ++k)
      sum += double{panel[(k * width) + i]} * panel[(k * width) + j];
    return sum;
  };
  for (int64_t i = 0; i < width; ++i) {
    for (int64_t j = 0; j < width; ++j) {
      // Each column is off by at most sqrt(256) / 2 in 46000, or in 32767 for a lone spike.
      EXPECT_NEAR(plain[(i * width) + j], exact(i, j), 5e-4 * std::sqrt(exact(i, i) * exact(j, j)));
    }
  }
}

void expect_the_plain_bits(IntegerLoops::Multiply multiply) {
  const int64_t width = current_isa().float32.panel_width;
  for (int64_t terms = width; terms <= kTerms; terms += width) {
    for (const int64_t count : {int64_t{1}, int64_t{3}, kTerms / width}) {
      const std::vector<float> panels = hard_panels(width, count);
      for (const bool upper_only : {false, true}) {
        EXPECT_EQ(gram(multiply, panels, terms, count, upper_only),
                  gram(current_isa().integers.multiply, panels, terms, count, upper_only))
            << terms << " terms, " << count << " panels";
      }
    }
  }
}

TEST(IntegerTiles, VnniGivesThePlainBits) {
  if (!current_units().vnni) GTEST_SKIP() << "needs VNNI";
  expect_the_plain_bits(current_isa().integers.multiply_with_vnni);
}

TEST(IntegerTiles, AmxGivesThePlainBits) {
  if (!current_units().amx) GTEST_SKIP() << "needs AMX";
  expect_the_plain_bits(current_isa().integers.multiply_with_amx);
}

}  // namespace
}  // namespace rankone::kernels::cpu
