#include "kernels/cpu/panels.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/threads.h"

namespace rankone::kernels::cpu {
namespace {

constexpr int64_t kHarmlessPaddingBytes = int64_t{4} << 20;
constexpr int64_t kMostBytesForWholeMatrices = int64_t{128} << 20;
/// The side of a task's block of a product: a slice of its left operand fits L2.
constexpr int64_t kTaskSide = 128;
constexpr int64_t kTasksPerThread = 4;

template <class T>
int64_t panel_width() {
  return current_loops<T>().panel_width;
}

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
void run_symmetric(const Product<T>& product) {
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
    if (column < blocks) current_loops<T>().symmetric_tiles(product, range(row), range(column));
  });
}

}  // namespace

template <class T>
PanelBatch<T>::PanelBatch(const TallBatch& batch, BandExchange exchange)
    : batch_(batch),
      exchange_(exchange),
      padded_rows_(round_up(batch.rows, panel_width<T>())),
      padded_columns_(round_up(batch.columns, panel_width<T>())) {}

template <class T>
bool PanelBatch<T>::fits() const {
  const int64_t elements = batch_.rows * batch_.columns;
  const int64_t padding = (padded_rows_ * padded_columns_) - elements;
  return padding <= std::max<int64_t>(elements / 4, kHarmlessPaddingBytes / sizeof(T));
}

template <class T>
int64_t PanelBatch<T>::bands() const {
  return (batch_.transposed ? padded_columns_ : padded_rows_) / panel_width<T>();
}

template <class T>
int64_t PanelBatch<T>::band_buffers(int64_t threads) const {
  return exchange_ ? std::min(threads, bands()) * panel_width<T>() * pitch() : 0;
}

template <class T>
void PanelBatch<T>::move(bool pack, int64_t position, const Panels<T>& panels, T* buffers) const {
  const int64_t elements = batch_.rows * batch_.columns;
  const int64_t band_size = panel_width<T>() * pitch();
  for_each_index(bands(), [&](int64_t index, int64_t worker) {
    const int64_t begin = index * band_size;
    const int64_t end = std::min(elements, begin + band_size);
    T* data = exchange_ ? buffers + (worker * band_size)
                        : static_cast<T*>(batch_.data) + (position * elements) + begin;
    const Band<T> band{data, index, (end - begin) / pitch(), pitch(), batch_.transposed};
    if (!pack) current_loops<T>().unpack_band(band, panels);
    if (exchange_) exchange_(pack, position, begin, end, data);
    if (pack) current_loops<T>().pack_band(band, panels);
  });
}

template <class T>
void PanelBatch<T>::for_each(bool is_small, c10::function_ref<int64_t(int64_t)> spare,
                             Workspace& workspace,
                             c10::function_ref<void(const PackedMatrix<T>&)> work) const {
  const int64_t packed = padded_rows_ * padded_columns_;
  // The bands' buffers and the work's spare memory are never in use together.
  const auto elements_for = [&](int64_t threads) {
    return packed + std::max(spare(threads), band_buffers(threads));
  };
  const auto process = [&](int64_t position, T* memory) {
    const Panels<T> panels{memory, padded_rows_, padded_columns_ / panel_width<T>()};
    move(true, position, panels, memory + packed);
    work({position, panels, memory + packed});
    move(false, position, panels, memory + packed);
  };
  constexpr auto kBytes = static_cast<int64_t>(sizeof(T));
  const int64_t threads = available_threads();
  const int64_t workers = std::min(threads, batch_.count);
  const int64_t each = elements_for(1);

  int64_t whole = is_small ? batch_.count : batch_.count - (batch_.count % threads);
  if (whole < 2 || workers * each * kBytes > kMostBytesForWholeMatrices) whole = 0;
  if (whole > 0) {
    auto* memory = static_cast<T*>(workspace.take(workers * each * kBytes));
    for_each_task(whole,
                  [&](int64_t task, int64_t worker) { process(task, memory + (worker * each)); });
  }
  for (int64_t position = whole; position < batch_.count; ++position) {
    process(position, static_cast<T*>(workspace.take(elements_for(threads) * kBytes)));
  }
}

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
      next_square_(buffers_ +
                   RowTasks<T>(tall_.rows, tall_.count * panel_width<T>(), available_threads())
                       .all_buffers) {}

template <class T>
Panels<T> PanelProducts<T>::new_square() {
  const int64_t side = tall_.count * panel_width<T>();
  const Square square{next_square_, side, tall_.count};
  next_square_ += side * side;
  return square;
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
  const RowTasks<T> tasks(tall_.rows, a.rows, available_threads());
  for_each_task(tasks.count, [&](int64_t task, int64_t worker) {
    const Range rows{task * tasks.tiles_each, std::min(tasks.tiles, (task + 1) * tasks.tiles_each)};
    current_loops<T>().multiply_rows(tall_, a, static_cast<T>(beta), rows,
                                     buffers_ + (worker * tasks.buffer));
  });
}

template class PanelBatch<float>;
template class PanelBatch<double>;
template class PanelProducts<float>;
template class PanelProducts<double>;

}  // namespace rankone::kernels::cpu
