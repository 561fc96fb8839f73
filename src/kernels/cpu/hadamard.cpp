#include "kernels/cpu/algorithms.h"
#include "kernels/cpu/threads.h"

namespace rankone::kernels::cpu {
namespace {

template <class T>
bool normalize_rows(const TallBatch& batch, BandExchange exchange, std::span<const KeySource> keys,
                    double eps, Workspace& workspace) {
  const PanelBatch<T> matrices(batch, exchange);
  if (!matrices.fits()) return false;
  const Loops<T>& loops = current_loops<T>();
  const HadamardWindows windows = hadamard_windows(batch.rows);
  const int64_t panel_size = matrices.padded_rows() * loops.panel_width;

  const auto normalize = [&](const PackedMatrix<T>& matrix) {
    const uint64_t key = key_of(keys[matrix.position].stream, *keys[matrix.position].step);
    const Panels<T>& panels = matrix.panels;
    T* factors = matrix.spare;
    for_each_index(panels.count, [&](int64_t panel, int64_t) {
      loops.hadamard_forward(panels.data + (panel * panel_size), windows, key);
    });
    for_each_index(panels.rows / loops.panel_width, [&](int64_t band, int64_t) {
      loops.row_factors(panels, band, static_cast<T>(eps), factors);
    });
    for_each_index(panels.count, [&](int64_t panel, int64_t) {
      loops.hadamard_back(panels.data + (panel * panel_size), windows, key, factors);
    });
  };
  const auto one_factor_a_row = [&](int64_t) { return matrices.padded_rows(); };
  matrices.for_each(batch.rows * batch.columns <= 65536, one_factor_a_row, workspace, normalize);
  return true;
}

}  // namespace

bool hadamard(const TallBatch& batch, BandExchange exchange, std::span<const KeySource> keys,
              double eps, Workspace& workspace) {
  const auto run = batch.dtype == Dtype::Float64 ? normalize_rows<double> : normalize_rows<float>;
  return run(batch, exchange, keys, eps, workspace);
}

}  // namespace rankone::kernels::cpu
