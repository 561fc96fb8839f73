#include <rankone/build_info.h>
#include <torch/version.h>

#include "kernels/cpu/isa.h"
#include "kernels/cpu/threads.h"
#include "kernels/cuda_build.h"

namespace rankone {

BuildInfo build_info() {
  const kernels::CudaBuild cuda = kernels::cuda_build();
  return {.version = RANKONE_VERSION,
          .torch_version = TORCH_VERSION,
          .isa = kernels::cpu::current_isa().name,
          .threads = static_cast<int>(kernels::cpu::available_threads()),
          .cuda = cuda.toolkit,
          .why_no_cuda = cuda.why_absent};
}

}  // namespace rankone
