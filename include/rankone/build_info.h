#pragma once

#include <string>

namespace rankone {

struct BuildInfo {
  std::string version;
  std::string torch_version;  ///< The one this binary was compiled against.
  std::string isa;            ///< The CPU kernels in use: "avx512", "avx2" or "default".
  int threads = 0;            ///< How many threads those kernels run on.
  std::string cuda;           ///< The toolkit that built the CUDA kernels; empty without them.
  std::string why_no_cuda;    ///< Why they were left out; empty with them.
};

BuildInfo build_info();

}  // namespace rankone
