#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "kernels/cpu/isa.h"
#include "kernels/random.h"

namespace rankone::kernels::cpu {
namespace {

constexpr int64_t kTerms = IntegerLoops::kMostTerms;

/// Columns that are noise, constant, two equal spikes or one: the last three reach the limits.
std::vector<float> hard_panel(int64_t width) {
  std::vector<float> panel(kTerms * width);
  for (int64_t i = 0; i < kTerms * width; ++i) {
    const int64_t row = i / width, column = i % width;
    const float noise = (static_cast<float>(random_bits(1, i, 0) >> 16) / 32768) - 1;
    const float kinds[] = {noise, -1, row == 0 || row == width / 2 ? -3.0F : 0,
                           row == 5 ? 1e-9F : 0};
    panel[i] = kinds[column % 4] * static_cast<float>(column + 1);
  }
  return panel;
}

TEST(IntegerTiles, BothInstructionsGiveTheSameSumsAndNoneOverflows) {
  if (!current_isa().has_fast_products) GTEST_SKIP() << "needs AVX2";
  const IntegerLoops& loops = current_isa().integers;
  const int64_t width = current_isa().float32.panel_width;
  const std::vector<float> panel = hard_panel(width);
  std::vector<float> integers(((kTerms / 2) + 1) * width);
  loops.quantize_columns(panel.data(), kTerms, integers.data());
  const auto gram = [&](IntegerLoops::Multiply multiply) {
    std::vector<float> out(width * width);
    Upcoming none;
    multiply({out.data(), {integers.data(), 0, 1}, integers.data(), kTerms, 1, false}, none, none);
    return out;
  };
  const auto exact = [&](int64_t i, int64_t j) {
    double sum = 0;
    for (int64_t k = 0; k < kTerms; ++k)
      sum += double{panel[(k * width) + i]} * panel[(k * width) + j];
    return sum;
  };
  const std::vector<float> plain = gram(loops.multiply);
  for (int64_t i = 0; i < width; ++i) {
    for (int64_t j = 0; j < width; ++j) {
      // Each column is off by at most sqrt(256) / 2 in 46000, or in 32767 for a lone spike.
      EXPECT_NEAR(plain[(i * width) + j], exact(i, j), 5e-4 * std::sqrt(exact(i, i) * exact(j, j)));
    }
  }
  if (current_units().vnni) {
    EXPECT_EQ(gram(loops.multiply_with_vnni), plain);
  }
}

}  // namespace
}  // namespace rankone::kernels::cpu
