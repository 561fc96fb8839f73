#pragma once

namespace rankone::kernels {

/// Exactly one of these is empty.
struct CudaBuild {
  const char* toolkit;
  const char* why_absent;
};

CudaBuild cuda_build();

}  // namespace rankone::kernels
