#include "engine/rounding.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "kernels/rounding.h"
#include "linalg/random.h"

namespace rankone::engine {
namespace {

/// The integer temporaries are several times the values' size.
constexpr int64_t kElementsAtOnce = int64_t{1} << 21;

void round_slice_(const at::Tensor& values, const at::Tensor& random, bool is_float16) {
  const auto dropped = static_cast<int32_t>(is_float16 ? kernels::kFloat16DroppedBits
                                                       : kernels::kBFloat16DroppedBits);
  at::Tensor lift;
  if (is_float16) {
    lift = values.abs().lt(kernels::kFloat16SmallestNormal).to(at::kFloat);
    lift.mul_(kernels::kFloat16SmallestNormal).copysign_(values);
  }
  const at::Tensor lifted = is_float16 ? values.add(lift) : values;
  const at::Tensor rounded = random.bitwise_and_(dropped)
                                 .add_(lifted.view(at::kInt))
                                 .bitwise_and_(~dropped)
                                 .view(at::kFloat);
  if (is_float16) rounded.sub_(lift);
  values.copy_(at::where(values.isnan(), values, rounded));
}

}  // namespace

void round_randomly_(const at::Tensor& values, Batch batch, const at::Tensor& steps, int64_t seed) {
  std::vector<int64_t> streams;
  std::vector<int64_t> offsets;
  std::vector<int64_t> pitches;
  for (const Matrix& matrix : batch) {
    streams.push_back(kernels::stream_of(kernels::Purpose::Rounding, seed, matrix.index(), 0));
    offsets.push_back(matrix.offset + matrix.place_shift);
    pitches.push_back(matrix.pitch + matrix.place_skip);
  }
  const at::Tensor keys = linalg::keys_of(streams, steps);
  const at::Tensor offset = linalg::integers_on(offsets, steps.device());
  const at::Tensor pitch = linalg::integers_on(pitches, steps.device());
  const bool is_float16 = batch.front().arrays->param.scalar_type() == at::kHalf;

  const int64_t columns = values.size(2);
  const at::Tensor flat = values.view({values.size(0), 1, -1});
  const int64_t width = std::max<int64_t>(1, kElementsAtOnce / values.size(0));
  for (int64_t first = 0; first < flat.size(2); first += width) {
    const at::Tensor slice = flat.slice(2, first, first + width);
    const at::Tensor element = at::arange(first, first + slice.size(2), steps.options());
    const at::Tensor places =
        pitch.sub(columns).mul(element.div(columns, "floor")).add_(element).add_(offset);
    round_slice_(slice, linalg::random_bits(keys, places), is_float16);
  }
}

}  // namespace rankone::engine
