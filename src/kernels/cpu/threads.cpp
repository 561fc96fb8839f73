#include "kernels/cpu/threads.h"

#include <ATen/Config.h>
#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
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

/// Runs `work(worker)` on up to `workers` threads of torch's pool. at::parallel_for is a header
/// that would need OpenMP here, and with clang a second runtime; this is torch's own copy of it.
void on_pool(int64_t workers, c10::function_ref<void(int64_t)> work) {
  std::atomic_flag failed;
  std::exception_ptr error;
  auto guarded = [&](int64_t worker) {
    try {
      work(worker);
    } catch (...) {  // torch's C interface would keep only a status
      if (!failed.test_and_set()) error = std::current_exception();
    }
  };
  const auto call = [](int64_t worker, int64_t /*end*/, void* context) {
    (*static_cast<decltype(guarded)*>(context))(worker);
  };
  TORCH_CHECK(torch_parallel_for(0, workers, 1, call, &guarded) == AOTI_TORCH_SUCCESS,
              "torch could not start its threads");
  if (error) std::rethrow_exception(error);
}

/// Only OpenMP gives each thread of its team exactly one index.
void on_each_thread(c10::function_ref<void(int64_t)> work) {
  on_pool(AT_PARALLEL_OPENMP ? available_threads() : 1, work);
}

/// This thread's own flush bits, while a DenormalsAsZero has set them.
thread_local std::optional<uint64_t> flush_bits_before;

}  // namespace

DenormalsAsZero::DenormalsAsZero(bool enabled) : is_outermost_(enabled && !flush_bits_before) {
  if (!is_outermost_) return;
  on_each_thread([](int64_t) {
    flush_bits_before = float_mode() & kFlushBits;
    set_float_mode(float_mode() | kFlushBits);
  });
}

// NOLINTNEXTLINE(bugprone-exception-escape): the same threads have started before
DenormalsAsZero::~DenormalsAsZero() {
  if (!is_outermost_) return;
  // A thread that joined the team meanwhile has inherited this one's mode.
  on_each_thread([inherited = flush_bits_before.value_or(0)](int64_t) {
    const uint64_t bits = std::exchange(flush_bits_before, std::nullopt).value_or(inherited);
    set_float_mode((float_mode() & ~kFlushBits) | bits);
  });
}

int64_t available_threads() {
  return inside_task || at::in_parallel_region() ? 1 : at::get_num_threads();
}

void for_each_task(int64_t count, c10::function_ref<void(int64_t, int64_t)> task) {
  if (inside_task) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  std::atomic<int64_t> next = 0;
  on_pool(std::min(count, available_threads()), [&](int64_t worker) {
    const WorkerScope scope;
    for (int64_t index = next++; index < count; index = next++) task(index, worker);
  });
}

void for_each_index(int64_t count, c10::function_ref<void(int64_t, int64_t)> task) {
  if (inside_task) return for_each_task(count, task);
  // A thread starts on its own share, where the last pass left data in its cache: fetching that
  // from another core can cost more than memory does. Then it helps those that were held up.
  const int64_t workers = std::min(count, available_threads());
  const int64_t runs = std::min(count, 8 * workers);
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
