// The CPU's vector code for narrow arrays, against the scalar arithmetic that every device shares.

#include <c10/util/BFloat16.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/backend.h"
#include "kernels/rounding.h"

namespace rankone::kernels {
namespace {

/// Lion's step on a block of three rows, with float32 arrays that any narrow dtype could hold.
struct NarrowStep {
  static constexpr int64_t kRows = 3, kColumns = int64_t{7} * 1021, kCount = kRows * kColumns;

  explicit NarrowStep(int64_t first_place) {
    for (uint32_t i = 0; i < kCount; ++i) {
      weight.push_back(c10::BFloat16(std::sin(static_cast<float>(i))));
      grad.push_back(c10::BFloat16(std::cos(static_cast<float>(i))));
      momentum.push_back(static_cast<float>(static_cast<int>(random_bits(1, i, 0) % 255) - 127) /
                         64);
    }
    block.place_shift = first_place;
  }

  void run(void* weights, const void* grads, void* momenta) {
    block.weight = weights;
    block.grad = grads;
    block.momentum = momenta;
    cpu_backend().run(Pass::SignStep, {&block, 1}, arguments);
  }
  void run() { run(weight.data(), grad.data(), momentum.data()); }

  int64_t place(int64_t i) const { return i + block.shift_of(i / kColumns); }
  uint32_t momentum_noise(int64_t i) const {
    return cheap_noise(static_cast<uint32_t>(key_of(block.momentum_stream, 5) +
                                             (static_cast<uint64_t>(place(i)) * kNoiseStride)));
  }

  std::vector<float> weight, grad, momentum;
  int64_t steps_done = 4;
  Block block{.steps_done = &steps_done,
              .rows = kRows,
              .columns = kColumns,
              .pitch = kColumns,
              .rounding_stream = 11,
              .shape_factor = 1,
              .place_skip = 1000,
              .momentum_stream = 12};
  PassArguments arguments{.weight_dtype = Dtype::Float32,
                          .grad_dtype = Dtype::Float32,
                          .momentum_dtype = Dtype::Float32,
                          .stochastic_rounding = true,
                          .lr = 0.01,
                          .lr_ratio = 1,
                          .weight_decay = 0.5,
                          .beta1 = 0.9,
                          .beta2 = 0.99};
};

std::vector<c10::BFloat16> in_bfloat16(const std::vector<float>& values) {
  return {values.begin(), values.end()};
}

TEST(CpuNarrow, BFloat16IsRoundedByItsPlace) {
  for (const int64_t first_place : {int64_t{0}, (int64_t{1} << 32) - 1500}) {
    NarrowStep exact(first_place), narrow(first_place);
    exact.run();
    auto weight = in_bfloat16(narrow.weight), momentum = in_bfloat16(narrow.momentum);
    narrow.arguments.weight_dtype = narrow.arguments.grad_dtype = Dtype::BFloat16;
    narrow.arguments.momentum_dtype = Dtype::BFloat16;
    narrow.run(weight.data(), in_bfloat16(narrow.grad).data(), momentum.data());
    for (int64_t i = 0; i < NarrowStep::kCount; ++i) {
      round_run<kBFloat16DroppedBits>(&exact.weight[i], 1, key_of(11, 5), exact.place(i));
      ASSERT_EQ(static_cast<float>(weight[i]), exact.weight[i]) << i;
      ASSERT_EQ(static_cast<float>(momentum[i]),
                round_randomly<kBFloat16DroppedBits>(exact.momentum[i], exact.momentum_noise(i)));
    }
  }
}

TEST(CpuNarrow, Int8IsRoundedInWholeRuns) {
  for (const int64_t length : {1, 7, 1021}) {
    NarrowStep exact(123), narrow(123);
    exact.run();
    std::vector<int8_t> momentum(NarrowStep::kCount);
    std::ranges::transform(narrow.momentum, momentum.begin(),
                           [](float x) { return static_cast<int8_t>(64 * x); });
    std::vector<float> scales(NarrowStep::kCount / length, 1.0F / 64);
    narrow.arguments.momentum_dtype = Dtype::Int8;
    narrow.arguments.scale_run = length;
    narrow.block.momentum_scales = scales.data();
    narrow.run(narrow.weight.data(), narrow.grad.data(), momentum.data());
    ASSERT_EQ(narrow.weight, exact.weight);
    for (int64_t first = 0; first < NarrowStep::kCount; first += length) {
      const std::span values(&exact.momentum[first], length);
      const float scale = scales[first / length];
      ASSERT_EQ(scale, std::max(std::ranges::max(values), -std::ranges::min(values)) / 127);
      for (int64_t i = first; i < first + length; ++i) {
        const double noisy =
            (double{exact.momentum[i]} / scale) + (exact.momentum_noise(i) / 65536.0);
        ASSERT_NEAR(momentum[i], noisy - 0.5, 0.5001) << i;
      }
    }
  }
}

TEST(CpuNarrow, ANanSurvivesAnyNoise) {
  NarrowStep step(0);
  step.grad.assign(NarrowStep::kCount, reinterpret_bits<float>(~0U));
  auto momentum = in_bfloat16(step.momentum);
  step.arguments.momentum_dtype = Dtype::BFloat16;
  step.run(step.weight.data(), step.grad.data(), momentum.data());
  EXPECT_TRUE(std::ranges::all_of(momentum, [](float x) { return std::isnan(x); }));
}

}  // namespace
}  // namespace rankone::kernels
