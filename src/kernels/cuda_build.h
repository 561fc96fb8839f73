#pragma once

#include <string>

namespace rankone::kernels {

/// Exactly one of these is empty.
struct CudaBuild {
  std::string toolkit;
  std::string why_absent;
};

CudaBuild cuda_build();

}  // namespace rankone::kernels
