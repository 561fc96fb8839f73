#include <rankone/build_info.h>
#include <torch/version.h>

#include "kernels/cpu/isa.h"
#include "kernels/cpu/threads.h"

namespace rankone {

BuildInfo build_info() {
  BuildInfo info{.version = RANKONE_VERSION,
                 .torch_version = TORCH_VERSION,
                 .isa = kernels::cpu::current_isa().name,
                 .threads = static_cast<int>(kernels::cpu::available_threads()),
                 .cuda = ""};
#ifdef RANKONE_CUDA_VERSION
  info.cuda = RANKONE_CUDA_VERSION;
#endif
  return info;
}

}  // namespace rankone
