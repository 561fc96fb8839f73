// The few functions of libtorch that the CPU kernels call.

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include <stdexcept>
#include <thread>
#include <vector>

int at::get_num_threads() { return 3; }
bool at::in_parallel_region() { return false; }

AOTITorchError torch_parallel_for(int64_t begin, int64_t end, int64_t, ParallelFunc call,
                                  void* context) {
  std::vector<std::jthread> threads;
  for (int64_t index = begin + 1; index < end; ++index) {
    threads.emplace_back(call, index, index + 1, context);
  }
  if (begin < end) call(begin, begin + 1, context);
  return AOTI_TORCH_SUCCESS;
}

void c10::detail::torchCheckFail(const char*, const char*, uint32_t, const char* message) {
  throw std::runtime_error(message);
}
