#include "kernels/cpu/panels.h"

#include <algorithm>

#include "kernels/cpu/threads.h"

namespace rankone::kernels::cpu {
namespace {

constexpr int64_t kHarmlessPaddingBytes = int64_t{4} << 20;
constexpr int64_t kMostBytesForWholeMatrices = int64_t{128} << 20;

}  // namespace

void for_each_matrix(int64_t count, bool is_small, c10::function_ref<int64_t(int64_t)> bytes,
                     Workspace& workspace, c10::function_ref<void(int64_t, void*)> work) {
  const int64_t threads = available_threads();
  const int64_t workers = std::min(threads, count);
  const int64_t each = round_up(bytes(1), 64);
  int64_t whole = is_small ? count : count - (count % threads);
  if (whole < 2 || workers * each > kMostBytesForWholeMatrices) whole = 0;
  if (whole > 0) {
    auto* memory = static_cast<char*>(workspace.take(workers * each));
    for_each_index(whole,
                   [&](int64_t task, int64_t worker) { work(task, memory + (worker * each)); });
  }
  for (int64_t position = whole; position < count; ++position) {
    work(position, workspace.take(bytes(threads)));
  }
}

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
  const auto bytes = [&](int64_t threads) {
    return (packed + std::max(spare(threads), band_buffers(threads))) * int64_t{sizeof(T)};
  };
  for_each_matrix(batch_.count, is_small, bytes, workspace, [&](int64_t position, void* memory) {
    const Panels<T> panels{static_cast<T*>(memory), padded_rows_,
                           padded_columns_ / panel_width<T>()};
    move(true, position, panels, panels.data + packed);
    work({position, panels, panels.data + packed});
    move(false, position, panels, panels.data + packed);
  });
}

template class PanelBatch<float>;
template class PanelBatch<double>;

}  // namespace rankone::kernels::cpu
