#include <algorithm>
#include <cmath>

#include "kernels/cpu/algorithms.h"
#include "kernels/cpu/threads.h"

// ROBN's direction. A row's norm needs every column, so there are two sweeps over strips of
// columns: transform and sum squares, then scale and transform back. A strip stays in one core's
// cache.
namespace rankone::kernels::cpu {
namespace {

bool is_small_to_transform(const TallBatch& batch) { return batch.rows * batch.columns <= 65536; }

uint64_t key_at(std::span<const KeySource> keys, int64_t position) {
  return key_of(keys[position].stream, *keys[position].step);
}

template <class T>
void write_signs(const HadamardWindows& windows, uint64_t key, T* signs) {
  const T scale = 1 / std::sqrt(static_cast<T>(windows.length));
  const T choices[] = {scale, -scale};
  for (int index = 0; index < windows.count; ++index) {
    for (int64_t row = 0; row < windows.length; row += 32) {
      const uint32_t word = hadamard_sign_word(key, index, row);
      for (int bit = 0; bit < std::min<int64_t>(32, windows.length); ++bit) {
        *signs++ = choices[(word >> bit) & 1];
      }
    }
  }
}

/// Leaves each row's factor in place of the first strip's sums of squares. A band with a sum out of
/// range, which is rare, is measured again by `careful_norms(band, norms)`.
template <class T>
void factors_from_squares(T* squares, int64_t strips, int64_t rows, double eps,
                          c10::function_ref<void(int64_t, T*)> careful_norms) {
  const int64_t width = panel_width<T>();
  const int64_t pitch = round_up(rows, width);
  const auto in_range = [](T sum) {
    return sum >= NormRange<T>::kLowest && sum <= NormRange<T>::kHighest;
  };
  constexpr int64_t kRowsPerTask = 1024;
  for_each_index(ceil_div(rows, kRowsPerTask), [&](int64_t task, int64_t) {
    const int64_t begin = task * kRowsPerTask, end = std::min(rows, begin + kRowsPerTask);
    for (int64_t strip = 1; strip < strips; ++strip) {
      for (int64_t i = begin; i < end; ++i) squares[i] += squares[(strip * pitch) + i];
    }
    for (int64_t first = begin; first < end; first += width) {
      const std::span sums(squares + first, std::min(width, end - first));
      const bool is_plain = std::ranges::all_of(sums, in_range);
      if (!is_plain) careful_norms(first / width, sums.data());
      for (T& sum : sums) sum = row_factor(is_plain ? std::sqrt(sum) : sum, static_cast<T>(eps));
    }
  });
}

/// A strip is a panel.
template <class T>
bool transform_panels(const TallBatch& batch, BandExchange exchange,
                      std::span<const KeySource> keys, double eps, Workspace& workspace) {
  const PanelBatch<T> matrices(batch, exchange);
  if (!matrices.fits()) return false;
  const Loops<T>& loops = current_loops<T>();
  const HadamardWindows windows = hadamard_windows(batch.rows);
  const int64_t panel_size = matrices.padded_rows() * loops.panel_width;
  const int64_t strips = matrices.padded_columns() / loops.panel_width;
  const bool two_fit_l2 = panel_size * sizeof(T) <= (size_t{512} << 10);

  const auto normalize = [&](const PackedMatrix<T>& matrix) {
    T* const signs = matrix.spare + (strips * matrix.panels.rows);
    write_signs(windows, key_at(keys, matrix.position), signs);
    const auto panel = [&](int64_t strip) { return matrix.panels.data + (strip * panel_size); };
    const auto after = [&](int64_t strip) -> Span<const T> {
      return {panel(strip + 1), panel(std::min(strip + (two_fit_l2 ? 2 : 1), strips))};
    };
    for_each_index(strips, [&](int64_t strip, int64_t) {
      T* squares = matrix.spare + (strip * matrix.panels.rows);
      loops.hadamard_forward(panel(strip), windows, signs, squares, after(strip));
    });
    factors_from_squares<T>(matrix.spare, strips, batch.rows, eps, [&](int64_t band, T* norms) {
      loops.row_norms(matrix.panels, band, norms);
    });
    for_each_index(strips, [&](int64_t strip, int64_t) {
      loops.hadamard_back(panel(strip), windows, signs, matrix.spare, after(strip));
    });
  };
  const auto spare = [&](int64_t) { return (strips + 2) * matrices.padded_rows(); };
  matrices.for_each(is_small_to_transform(batch), spare, workspace, normalize);
  return true;
}

/// Where columns are contiguous lines, a few at a time stay in L1 from the look-ahead through the
/// transform, and again from the scaling to the update.
void transform_lines(const TallBatch& batch, BandExchange exchange, std::span<const KeySource> keys,
                     double eps, Workspace& workspace, ExchangeSources sources) {
  const LineLoops& loops = current_isa().lines;
  const HadamardWindows windows = hadamard_windows(batch.rows);
  const int64_t length = batch.rows, width = panel_width<float>();
  const int64_t pitch = round_up(length, width), strips = ceil_div(batch.columns, width);
  const int64_t at_once = std::clamp<int64_t>(4096 / length, 1, width);
  const int64_t copy_size = exchange ? round_up(length * batch.columns, width) : 0;
  const int64_t buffer_size = exchange ? at_once * pitch : 0;
  const auto bytes = [&](int64_t threads) {
    const int64_t buffers = std::min(threads, strips) * buffer_size;
    return (copy_size + ((2 + strips) * pitch) + buffers) * int64_t{sizeof(float)};
  };
  // Calls `function` with each strip's lines, `at_once` at a time.
  const auto sweep = [&](c10::function_ref<void(Range, int64_t)> function) {
    for_each_index(strips, [&](int64_t strip, int64_t worker) {
      const int64_t end = std::min(batch.columns, (strip + 1) * width);
      for (int64_t line = strip * width; line < end; line += at_once) {
        function({line, std::min(end, line + at_once)}, worker);
      }
    });
  };

  const auto normalize = [&](int64_t position, void* memory) {
    float* const signs = static_cast<float*>(memory) + copy_size;
    float* const squares = signs + (2 * pitch);
    float* const buffers = squares + (strips * pitch);
    float* const y = exchange
                         ? static_cast<float*>(memory)
                         : static_cast<float*>(batch.data) + (position * length * batch.columns);
    write_signs(windows, key_at(keys, position), signs);
    // The next lines of the copy, and what the next exchange will read.
    const auto upcoming = [&](bool produce, Range lines) -> Streams {
      const int64_t next = std::min(lines.end, batch.columns - 1) * length;
      std::array<const void*, 2> arrays{y + next, y + next};
      if (sources) arrays = sources(produce, position, produce ? next : lines.begin * length);
      return {{arrays[0], arrays[1], y + next}, at_once * length * int64_t{sizeof(float)}};
    };
    sweep([&](Range lines, int64_t) {
      float* const sums = squares + (lines.begin / width * pitch);
      if (lines.begin % width == 0) std::fill_n(sums, length, 0.0F);
      float* const first = y + (lines.begin * length);
      if (exchange) exchange(true, position, lines.begin * length, lines.end * length, first);
      Streams streams = upcoming(true, lines);
      for (int64_t i = lines.begin; i < lines.end; ++i) {
        loops.forward(y + (i * length), windows, signs, sums, streams);
      }
    });
    factors_from_squares<float>(squares, strips, length, eps, [&](int64_t band, float* norms) {
      const int64_t count = std::min(width, length - (band * width));
      loops.column_norms(y + (band * width), batch.columns, count, length, norms);
    });
    sweep([&](Range lines, int64_t worker) {
      float* const out = exchange ? buffers + (worker * buffer_size) : y + (lines.begin * length);
      Streams streams = upcoming(false, lines);
      for (int64_t i = lines.begin; i < lines.end; ++i) {
        loops.back(y + (i * length), windows, signs, squares, out + ((i - lines.begin) * length),
                   streams);
      }
      if (exchange) exchange(false, position, lines.begin * length, lines.end * length, out);
    });
  };
  for_each_matrix(batch.count, is_small_to_transform(batch), bytes, workspace, normalize);
}

}  // namespace

bool hadamard(const TallBatch& batch, BandExchange exchange, std::span<const KeySource> keys,
              double eps, Workspace& workspace, ExchangeSources sources) {
  if (batch.dtype == Dtype::Float64)
    return transform_panels<double>(batch, exchange, keys, eps, workspace);
  if (!batch.transposed || batch.rows < LineLoops::kShortestWindow ||
      !current_isa().has_fast_products) {
    return transform_panels<float>(batch, exchange, keys, eps, workspace);
  }
  transform_lines(batch, exchange, keys, eps, workspace, sources);
  return true;
}

}  // namespace rankone::kernels::cpu
