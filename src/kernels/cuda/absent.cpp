// Takes the place of backend.cu in a build without the CUDA kernels.

#include "kernels/backend.h"
#include "kernels/cuda_build.h"

namespace rankone::kernels {

CudaBuild cuda_build() { return {.toolkit = "", .why_absent = RANKONE_WHY_NO_CUDA}; }

const Backend* cuda_backend() { return nullptr; }

}  // namespace rankone::kernels
