#include "kernels/backend.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/algorithms.h"
#include "kernels/cpu/threads.h"

namespace rankone::kernels {
namespace cpu {
namespace {

/// Norms are summed chunk by chunk in a fixed order, whatever the number of threads.
constexpr int64_t kChunk = 16384;

/// The pieces of some blocks that threads take.
struct Chunks {
  Chunks(Pass pass, std::span<const Block> blocks, const PassArguments& arguments)
      : length(in_whole_runs(kChunk, pass, arguments)) {
    for (const Block& block : blocks) {
      first.push_back(first.back() + ceil_div(block.rows * block.columns, length));
    }
  }

  int64_t length;
  /// Where each block's chunks start in one list of them all, and last, the length of that list.
  std::vector<int64_t> first{0};
};

/// Elements [begin, end) of a block, whose packed values start at `packed_offset`.
template <class T>
SquareSum<double> run_elements(Pass pass, const Block& block, const PassArguments& arguments,
                               int64_t position, Range elements, int64_t packed_offset) {
  const Factors<T> factors = factors_for<T>(arguments, block, position);
  auto sum = SquareSum<double>::zero();
  for (int64_t element = elements.begin; element < elements.end;) {
    const int64_t column = element % block.columns;
    const Run run{.offset = block.offset + (element / block.columns * block.pitch) + column,
                  .packed_offset = packed_offset + element - elements.begin,
                  .count = std::min(block.columns - column, elements.end - element),
                  .place_shift = block.shift_of(element / block.columns)};
    current_loops<T>().run_pass(pass, block, arguments, factors, run, sum);
    element += run.count;
  }
  return sum;
}

auto element_runner(const PassArguments& arguments) {
  return arguments.weight_dtype == Dtype::Float64 ? run_elements<double> : run_elements<float>;
}

void run_chunks(Pass pass, std::span<const Block> blocks, const PassArguments& arguments,
                const Chunks& chunks, SquareSum<double>* sums) {
  const std::vector<int64_t>& first = chunks.first;
  for_each_index(first.back(), [&](int64_t chunk, int64_t) {
    const int64_t position = std::ranges::upper_bound(first, chunk) - first.begin() - 1;
    const Block& block = blocks[position];
    const int64_t size = block.rows * block.columns;
    const int64_t begin = (chunk - first[position]) * chunks.length;
    const auto sum = element_runner(arguments)(pass, block, arguments, position,
                                               {begin, std::min(size, begin + chunks.length)},
                                               (position * size) + begin);
    if (sums != nullptr) sums[chunk] = sum;
  });
}

class CpuBackend final : public Backend {
 public:
  /// Little enough that the next pass finds it in the last-level cache.
  int64_t batch_bytes() const override { return std::min<int64_t>(available_threads(), 8) << 22; }

  void run(Pass pass, std::span<const Block> blocks,
           const PassArguments& arguments) const override {
    if (arguments.overflowed()) return;
    run_chunks(pass, blocks, arguments, Chunks(pass, blocks, arguments), nullptr);
  }

  void measure(Pass pass, std::span<const Block> blocks, const PassArguments& arguments,
               NormGoal goal, Scaling* scalings, Workspace& /*workspace*/) const override {
    const Chunks chunks(pass, blocks, arguments);
    const std::vector<int64_t>& first = chunks.first;
    std::vector<SquareSum<double>> sums(first.back());
    run_chunks(pass, blocks, arguments, chunks, sums.data());
    for (size_t position = 0; position < blocks.size(); ++position) {
      auto total = SquareSum<double>::zero();
      for (int64_t i = first[position]; i < first[position + 1]; ++i) total.add(sums[i]);
      scalings[position] = arguments.weight_dtype == Dtype::Float64
                               ? scaling_towards<double>(goal, total)
                               : scaling_towards<float>(goal, total);
    }
  }

  bool normalize_hadamard_rows(const TallBatch& batch, std::span<const KeySource> keys, double eps,
                               Workspace& workspace) const override {
    return hadamard(batch, nullptr, keys, eps, workspace);
  }

  /// The step is bound by memory, and this way a matrix is copied once instead of twice.
  bool hadamard_step(std::span<const Block> blocks, const PassArguments& arguments,
                     const TallBatch& batch, std::span<const KeySource> keys, double eps,
                     Workspace& workspace) const override {
    // An exchange takes whole rows, which must then hold whole runs of int8 momentum.
    const int64_t row = batch.transposed ? batch.rows : batch.columns;
    if (in_whole_runs(row, Pass::LookAhead, arguments) != row) return false;
    const auto exchange = [&](bool produce, int64_t position, int64_t begin, int64_t end,
                              void* buffer) {
      PassArguments through_buffer = arguments;
      through_buffer.packed = buffer;
      through_buffer.packed_dtype = batch.dtype;
      element_runner(arguments)(produce ? Pass::LookAhead : Pass::Apply, blocks[position],
                                through_buffer, position, {begin, end}, 0);
    };
    const auto sources = [&](bool produce, int64_t position, int64_t element) {
      const Block& b = blocks[position];
      const int64_t offset = b.offset + (element / b.columns * b.pitch) + (element % b.columns);
      const auto at = [&](const void* array, Dtype dtype) -> const void* {
        return static_cast<const char*>(array) + (offset * (dtype == Dtype::Float32 ? 4 : 2));
      };
      const void* weight = at(b.weight, arguments.weight_dtype);
      return produce ? std::array{at(b.grad, arguments.grad_dtype), at(b.momentum, Dtype::Float32)}
                     : std::array{weight, weight};
    };
    return arguments.overflowed() || hadamard(batch, exchange, keys, eps, workspace, sources);
  }

  bool iterate(const TallBatch& batch, const Iteration& steps, Workspace& memory) const override {
    return newton_schulz(batch, steps, memory);
  }
  bool takes_narrow_momentum(int64_t scale_run) const override { return scale_run <= kSlice; }
  bool has_units(Dtype dtype) const override {
    if (dtype == Dtype::BFloat16) return current_units().bfloat16;
    return dtype != Dtype::Float16 || current_units().float16;
  }
};

}  // namespace
}  // namespace cpu

const Backend& cpu_backend() {
  static const cpu::CpuBackend kBackend;
  return kBackend;
}

}  // namespace rankone::kernels
