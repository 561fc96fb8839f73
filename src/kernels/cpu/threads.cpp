#include "kernels/cpu/threads.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#if AT_PARALLEL_OPENMP && !defined(_OPENMP) && !defined(__clang_analyzer__)
#error "This torch threads with OpenMP: without it, at::parallel_for would run on one thread."
#endif

namespace rankone::kernels::cpu {
namespace {

#ifdef __x86_64__
constexpr uint64_t kFlushBits = 0x8040;  // MXCSR: flush to zero, and denormals are zero
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;  // FPCR.FZ
uint64_t float_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t /*mode*/) {}
#endif

thread_local bool inside_task = false;

/// Marks this thread as a worker, and flushes denormals while it is one.
class WorkerScope {
 public:
  WorkerScope() {
    inside_task = true;
    set_float_mode(saved_ | kFlushBits);
  }
  ~WorkerScope() {
    set_float_mode(saved_);
    inside_task = false;
  }
  WorkerScope(const WorkerScope&) = delete;
  WorkerScope& operator=(const WorkerScope&) = delete;

 private:
  uint64_t saved_ = float_mode();
};

}  // namespace

int64_t available_threads() {
  return inside_task || at::in_parallel_region() ? 1 : at::get_num_threads();
}

void for_each_task(int64_t count, c10::function_ref<void(int64_t, int64_t)> task) {
  if (inside_task) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, std::min(count, available_threads()), 1, [&](int64_t worker, int64_t) {
    const WorkerScope scope;
    for (int64_t index = next++; index < count; index = next++) task(index, worker);
  });
}

void for_each_index(int64_t count, c10::function_ref<void(int64_t, int64_t)> task) {
  if (inside_task) return for_each_task(count, task);
  // A thread starts on its own share, where the last pass left data in its cache: fetching that
  // from another core can cost more than memory does. Then it helps those that were held up.
  const int64_t workers = std::min(count, available_threads());
  const int64_t runs = std::min(count, 4 * workers);
  std::vector<std::atomic_flag> taken(runs);
  for_each_task(workers, [&](int64_t, int64_t worker) {
    for (int64_t turn = 0; turn < runs; ++turn) {
      const int64_t run = ((runs * worker / workers) + turn) % runs;
      if (taken[run].test() || taken[run].test_and_set()) continue;
      for (int64_t index = count * run / runs; index < count * (run + 1) / runs; ++index) {
        task(index, worker);
      }
    }
  });
}

}  // namespace rankone::kernels::cpu
