#include "engine/int8_momentum.h"

#include <c10/util/accumulate.h>

#include <numeric>

#include "engine/matrices.h"
#include "kernels/rounding.h"

namespace rankone::engine {
namespace {

/// Shorter runs are more accurate. At 40 entries, the scales add a tenth of a byte to each.
constexpr int64_t kPreferredRun = 64;
constexpr int64_t kShortestCheapRun = 40;

/// The least divisor from kPreferredRun on, or else `length` itself.
int64_t run_dividing(int64_t length) {
  int64_t best = length;
  for (int64_t low = 1; low <= length / low && low < best; ++low) {
    if (length % low != 0) continue;
    if (low >= kPreferredRun) return low;
    if (length / low >= kPreferredRun) best = length / low;
  }
  return best;
}

int64_t slice_of(at::IntArrayRef sizes) {
  return sizes.empty() ? 1 : c10::multiply_integers(sizes.slice(1));
}

/// The longest run that lies within one matrix wherever it starts.
int64_t longest_run(const Group& group, at::IntArrayRef sizes) {
  int64_t common = 0;
  for (size_t rule = 0; rule < group.rules.size(); ++rule) {
    const auto& potential = group.rules[rule].potential;
    for (const Matrix& matrix : matrices_of(nullptr, group, rule, stacking_of(sizes, group.layout),
                                            potential ? potential->traits().blocks : 1)) {
      common = std::gcd(common, matrix.is_dense() ? matrix.elements() : matrix.columns);
    }
  }
  return std::max<int64_t>(1, common);
}

/// A run of a whole weight may span short rows. A shard's never does.
int64_t run_of(const Group& group, at::IntArrayRef sizes, bool is_shard) {
  const int64_t longest = longest_run(group, sizes);
  const int64_t in_slice = std::gcd(longest, slice_of(sizes));
  return run_dividing(is_shard || in_slice >= kShortestCheapRun ? in_slice : longest);
}

}  // namespace

int64_t scale_run_of(const Group& group, const Weight& weight) {
  const at::IntArrayRef sizes = weight.whole_sizes();
  if (!weight.is_shard()) return run_of(group, sizes, false);
  TORCH_CHECK_VALUE(!weight.sharding->is_flat, "state_dtype=int8 needs shards of whole rows, but ",
                    weight.name, " was flattened before it was cut; use bfloat16");
  for (const distributed::Box& box : weight.sharding->boxes) {
    for (size_t dim = 1; dim < box.size(); ++dim) {
      TORCH_CHECK_VALUE(box[dim].count == sizes[dim], "state_dtype=int8 needs weights that are ",
                        "sharded along their first dimension, but ", weight.name,
                        " has the placement Shard(", dim, "); use bfloat16 for it");
    }
  }
  return run_of(group, sizes, true);
}

std::vector<int64_t> scale_sizes(const Weight& weight, int64_t run) {
  const at::IntArrayRef sizes = weight.param.sizes();
  if (sizes.empty() || slice_of(sizes) % run != 0) return {weight.param.numel() / run};
  return {sizes[0], slice_of(sizes) / run};
}

at::Tensor scales_to_save(const Group& group, const Weight& weight) {
  const at::IntArrayRef sizes = weight.whole_sizes();
  const int64_t run = std::gcd(run_of(group, sizes, false), run_of(group, sizes, true));
  const at::Tensor& scales = weight.state.at(scales_name(group));
  return scales.reshape({scales.numel(), 1})
      .repeat({1, scale_run_of(group, weight) / run})
      .reshape(scale_sizes(weight, run));
}

bool take_scales(const at::Tensor& saved, const at::Tensor& scales) {
  if (saved.sizes() == scales.sizes()) {
    scales.copy_(saved);
    return true;
  }
  const bool has_same_rows =
      saved.dim() == 2 && (scales.dim() == 1 || saved.size(0) == scales.size(0));
  if (!has_same_rows || scales.numel() == 0 || saved.numel() % scales.numel() != 0) return false;
  const at::Tensor repeats = saved.reshape({scales.numel(), -1});
  const at::Tensor first = repeats.narrow(1, 0, 1);
  if (!saved.is_meta() && !repeats.equal(first.expand_as(repeats))) return false;
  scales.copy_(first.reshape_as(scales));
  return true;
}

at::Tensor adam_roots(const at::Tensor& second_moment) {
  return second_moment.sqrt().clamp_max_(second_moment.scalar_type() == at::kDouble ? 1e160 : 1e20);
}

at::Tensor from_int8(const Weight& weight, const at::Tensor& momentum, at::Tensor scales) {
  if (momentum.numel() == 0) return momentum.to(at::kFloat);
  const bool is_whole =
      weight.is_shard() && (scales.dim() != 2 || scales.size(0) == weight.whole_sizes()[0]);
  const at::IntArrayRef sizes = is_whole ? weight.whole_sizes() : momentum.sizes();
  const int64_t elements = c10::multiply_integers(sizes);
  TORCH_CHECK_VALUE(scales.numel() > 0 && elements % scales.numel() == 0, "the checkpoint has ",
                    scales.numel(), " scales for the int8 momentum of ", weight.name,
                    ", which do not divide its shape ", sizes);
  scales = scales.reshape({-1, 1}).expand({-1, elements / scales.numel()}).reshape(sizes);
  if (is_whole) {
    if (weight.sharding->is_flat) scales = scales.flatten();
    const distributed::Box& box = weight.sharding->boxes[weight.sharding->rank];
    for (int64_t dim = 0; dim < std::ssize(box); ++dim) {
      scales = scales.narrow(dim, box[dim].first, box[dim].count);
    }
  }
  return momentum.mul(scales.to(momentum.device()));
}

void to_int8(const at::Tensor& values, const at::Tensor& momentum, const at::Tensor& scales) {
  if (values.numel() == 0) return;
  const at::Tensor runs = values.to(scales.options()).reshape({scales.numel(), -1});
  scales.view({-1, 1}).copy_(runs.abs().amax(1, true).div_(kernels::kLargestInt8));
  momentum.view_as(runs).copy_(runs.div(scales.view({-1, 1})).nan_to_num_(0, 0, 0).round_());
}

}  // namespace rankone::engine
