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

bool has_fast_pairs() {
#ifdef __x86_64__
  // Intel's cores have the instruction too, but on fewer ports than their float32 products.
  return &current_isa() == &kIsaAVX512 && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace rankone::kernels::cpu
