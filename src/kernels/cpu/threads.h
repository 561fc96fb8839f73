#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace rankone::kernels::cpu {

/// The threads that a loop started here would get: one inside another parallel loop.
int64_t available_threads();

/// Runs `task(index, worker)` for each index below `count` on torch's pool, handing indices out in
/// order to whichever thread is free. `worker` is below min(count, available_threads()). Tasks
/// treat denormals as zero, which would otherwise slow some CPUs a hundredfold.
void for_each_task(int64_t count, c10::function_ref<void(int64_t, int64_t)> task);

/// The same for many short tasks, which threads take in long runs of neighbours.
void for_each_index(int64_t count, c10::function_ref<void(int64_t, int64_t)> task);

/// While one lives, this thread and its team in torch's pool treat denormals as zero, and so do
/// ATen's operators and the BLAS that runs on that team.
class DenormalsAsZero {
 public:
  explicit DenormalsAsZero(bool enabled);
  ~DenormalsAsZero();
  DenormalsAsZero(const DenormalsAsZero&) = delete;
  DenormalsAsZero& operator=(const DenormalsAsZero&) = delete;

 private:
  bool is_outermost_;
};

}  // namespace rankone::kernels::cpu
