#include "kernels/cpu/products.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/threads.h"

namespace rankone::kernels::cpu {
namespace {

/// The side of a task's block of a product: a slice of its left operand fits L2.
constexpr int64_t kTaskSide = 128;
constexpr int64_t kTasksPerThread = 4;

template <class T>
int64_t tiles_per_task(int64_t most, int64_t threads) {
  const int64_t largest = kTaskSide / panel_width<T>();
  return threads == 1 ? largest : std::clamp<int64_t>(most, 1, largest);
}

/// How Y's rows are shared out for multiplying in place.
template <class T>
struct RowTasks {
  RowTasks(int64_t rows, int64_t columns, int64_t threads)
      : tiles(rows / panel_width<T>()),
        tiles_each(
            std::min(tiles, tiles_per_task<T>(tiles / (kTasksPerThread * threads), threads))),
        count(ceil_div(tiles, tiles_each)),
        buffer(tiles_each * panel_width<T>() * columns),
        all_buffers(buffer * std::min(count, threads)) {}

  int64_t tiles, tiles_each, count, buffer, all_buffers;
};

template <class T>
void run_symmetric(const Product<T>& product,
                   void (*symmetric_tiles)(const Product<T>&, Range,
                                           Range) = current_loops<T>().symmetric_tiles) {
  const int64_t threads = available_threads();
  const int64_t tiles = product.out.count;
  // Half of the blocks are skipped.
  const auto wanted = static_cast<int64_t>(std::sqrt(2 * kTasksPerThread * threads));
  const int64_t side = tiles_per_task<T>(tiles / wanted, threads);
  const int64_t blocks = ceil_div(tiles, side);
  const auto range = [&](int64_t block) {
    return Range{block * side, std::min(tiles, (block + 1) * side)};
  };
  for_each_task(blocks * blocks, [&](int64_t task, int64_t) {
    // The diagonal's half-sized blocks go last, where they even out the threads.
    const int64_t row = task % blocks;
    const int64_t column = row + (blocks - 1 - (task / blocks));
    if (column < blocks) symmetric_tiles(product, range(row), range(column));
  });
}

/// Calls `multiply` on every stretch of Y's rows, with a buffer as large as the stretch.
template <class T>
void for_each_stretch(const Panels<T>& tall, T* buffers,
                      c10::function_ref<void(Range, T*)> multiply) {
  const RowTasks<T> tasks(tall.rows, tall.count * panel_width<T>(), available_threads());
  for_each_task(tasks.count, [&](int64_t task, int64_t worker) {
    multiply({task * tasks.tiles_each, std::min(tasks.tiles, (task + 1) * tasks.tiles_each)},
             buffers + (worker * tasks.buffer));
  });
}

}  // namespace

template <class T>
int64_t PanelProducts<T>::spare_elements(const PanelBatch<T>& batch, int64_t squares,
                                         int64_t threads) {
  const int64_t side = batch.padded_columns();
  return RowTasks<T>(batch.padded_rows(), side, threads).all_buffers + (squares * side * side);
}

template <class T>
PanelProducts<T>::PanelProducts(const PackedMatrix<T>& matrix)
    : tall_(matrix.panels),
      buffers_(matrix.spare),
      unused_(buffers_ +
              RowTasks<T>(tall_.rows, tall_.count * panel_width<T>(), available_threads())
                  .all_buffers) {}

template <class T>
Panels<T> PanelProducts<T>::new_square() {
  const int64_t side = tall_.count * panel_width<T>();
  return {take(side * side), side, tall_.count};
}

template <class T>
void PanelProducts<T>::gram(Square& out) const {
  run_symmetric<T>({out, tall_, tall_, out, 1, 0});
}

template <class T>
void PanelProducts<T>::symmetric(Square& out, const Square& a, const Square& b, double alpha,
                                 const Square& c, double beta) const {
  run_symmetric<T>({out, a, b, c, static_cast<T>(alpha), static_cast<T>(beta)});
}

template <class T>
void PanelProducts<T>::shifted(Square& out, const Square& a, double shift) const {
  const int64_t width = panel_width<T>();
  for_each_index(a.count, [&](int64_t panel, int64_t) {
    const int64_t start = panel * a.rows * width;
    std::copy_n(a.data + start, a.rows * width, out.data + start);
    T* diagonal_tile = out.data + start + (panel * width * width);
    for (int64_t i = 0; i < width; ++i) diagonal_tile[i * (width + 1)] += static_cast<T>(shift);
  });
}

template <class T>
void PanelProducts<T>::multiply(const Square& a, double beta) const {
  for_each_stretch<T>(tall_, buffers_, [&](Range rows, T* buffer) {
    current_loops<T>().multiply_rows(tall_, a, static_cast<T>(beta), rows, buffer);
  });
}

template class PanelProducts<float>;
template class PanelProducts<double>;

int64_t PairProducts::spare_elements(const PanelBatch<float>& batch, int64_t squares,
                                     int64_t threads) {
  return PanelProducts<float>::spare_elements(batch, squares, threads) +
         (((batch.padded_rows() / 2) + 1) * batch.padded_columns());
}

PairProducts::PairProducts(const PackedMatrix<float>& matrix, bool narrow_squares)
    : wide_(matrix),
      narrow_squares_(narrow_squares),
      pairs_(wide_.take(matrix.panels.rows / 2 * matrix.panels.count * panel_width<float>())),
      diagonal_(wide_.take(matrix.panels.count * panel_width<float>())) {}

Panels<float> PairProducts::pairs_of(const Panels<float>& matrix) const {
  const int64_t size = matrix.rows * panel_width<float>();
  for_each_index(matrix.count, [&](int64_t panel, int64_t) {
    current_isa().pairs.pair_rows(matrix.data + (panel * size), matrix.rows,
                                  pairs_ + (panel * size / 2));
  });
  return {pairs_, matrix.rows / 2, matrix.count};
}

void PairProducts::gram(Square& out) const {
  const Panels<float> y = pairs_of(wide_.tall_);
  run_symmetric<float>({out, y, y, out, 1, 0}, current_isa().pairs.symmetric_tiles);
}

void PairProducts::symmetric(Square& out, const Square& a, const Square& b, double alpha,
                             const Square& c, double beta) const {
  if (!narrow_squares_ || a.data != b.data) return wide_.symmetric(out, a, b, alpha, c, beta);
  const Panels<float> pairs = pairs_of(a);
  run_symmetric<float>({out, pairs, pairs, c, static_cast<float>(alpha), static_cast<float>(beta)},
                       current_isa().pairs.symmetric_tiles);
}

void PairProducts::multiply(const Square& a, double beta) const {
  // The diagonal can be 40 times the rest, too large to round, so it is applied in float32.
  const int64_t width = panel_width<float>();
  for (int64_t i = 0; i < a.rows; ++i) {
    float& entry = a.data[(((i / width * a.rows) + i) * width) + (i % width)];
    diagonal_[i] = std::exchange(entry, 0) + static_cast<float>(beta);
  }
  const Panels<float> pairs = pairs_of(a);
  for_each_stretch<float>(wide_.tall_, wide_.buffers_, [&](Range rows, float* buffer) {
    current_isa().pairs.multiply_rows(wide_.tall_, pairs, diagonal_, rows, buffer);
  });
}

}  // namespace rankone::kernels::cpu
