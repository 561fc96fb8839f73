#include "kernels/cpu/isa.h"

#include <ATen/Version.h>

#include <string>

namespace rankone::kernels::cpu {

const Isa& current_isa() {
#ifdef __x86_64__
  static const Isa* const kChosen = [] {
    const std::string level = at::get_cpu_capability();
    if (level == "AVX512") return &kIsaAVX512;
    return level == "AVX2" ? &kIsaAVX2 : &kIsaDEFAULT;
  }();
  return *kChosen;
#else
  return kIsaDEFAULT;
#endif
}

}  // namespace rankone::kernels::cpu
