#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

#include "kernels/backend.h"
#include "kernels/cpu/isa.h"

// Threaded work on matrices in panel form.
namespace rankone::kernels::cpu {

template <class T>
int64_t panel_width() {
  return current_loops<T>().panel_width;
}

/// Calls `work(position, memory)` for each of `count` matrices. Threads take whole matrices where
/// there are enough, or where `is_small` says that one is not worth sharing. `bytes(threads)` is
/// the memory that `work` needs when that many threads share a matrix.
void for_each_matrix(int64_t count, bool is_small, c10::function_ref<int64_t(int64_t)> bytes,
                     Workspace& workspace, c10::function_ref<void(int64_t, void*)> work);

/// A matrix of a batch, copied into panels for as long as it is worked on.
template <class T>
struct PackedMatrix {
  int64_t position;
  Panels<T> panels;
  T* spare;  ///< As many elements as were asked for.
};

/// Stands in for a batch's data: produces or consumes elements [begin, end) of one matrix.
using BandExchange = c10::function_ref<void(bool produce, int64_t position, int64_t begin,
                                            int64_t end, void* buffer)>;

template <class T>
class PanelBatch {
 public:
  explicit PanelBatch(const TallBatch& batch, BandExchange exchange = nullptr);

  /// False for matrices so thin that padding them to whole panels would waste much memory.
  bool fits() const;
  int64_t padded_rows() const { return padded_rows_; }
  int64_t padded_columns() const { return padded_columns_; }

  /// for_each_matrix, with each packed before `work` and unpacked after it. `spare` counts
  /// elements.
  void for_each(bool is_small, c10::function_ref<int64_t(int64_t)> spare, Workspace& workspace,
                c10::function_ref<void(const PackedMatrix<T>&)> work) const;

 private:
  int64_t pitch() const { return batch_.transposed ? batch_.rows : batch_.columns; }
  int64_t bands() const;
  int64_t band_buffers(int64_t threads) const;
  void move(bool pack, int64_t position, const Panels<T>& panels, T* buffers) const;

  TallBatch batch_;
  BandExchange exchange_;
  int64_t padded_rows_;
  int64_t padded_columns_;
};

}  // namespace rankone::kernels::cpu
