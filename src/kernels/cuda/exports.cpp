// All that the kernels' own library shows to the Python package, which loads it.

#include "kernels/backend.h"
#include "kernels/cuda_build.h"

extern "C" {

[[gnu::visibility("default")]] const rankone::kernels::Backend* rankone_cuda_backend() {
  return rankone::kernels::cuda_backend();
}

[[gnu::visibility("default")]] const char* rankone_cuda_toolkit() {
  static const rankone::kernels::CudaBuild kBuild = rankone::kernels::cuda_build();
  return kBuild.toolkit.c_str();
}
}
