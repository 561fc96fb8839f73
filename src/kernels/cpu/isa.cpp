#include "kernels/cpu/isa.h"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <ATen/cpu/Utils.h>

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

const Units& current_units() {
  static const Units kUnits = []() -> Units {
#ifdef __x86_64__
    const auto has = [features = at::cpu::get_cpu_capabilities()](const char* name) {
      return features.contains(name) && features.at(name).toBool();
    };
    if (&current_isa() == &kIsaAVX2) {
      // These cores multiply int16 on one port alone.
      const bool is_old = __builtin_cpu_is("haswell") || __builtin_cpu_is("broadwell") ||
                          __builtin_cpu_is("amdfam15h") || __builtin_cpu_is("amdfam17h");
      return {.vnni = has("avx_vnni"), .int16 = !is_old};
    }
    if (&current_isa() != &kIsaAVX512) return {};
    const auto has_amx = [&](const char* name) { return has(name) && at::cpu::init_amx(); };
    // Intel's cores have the instruction too, but on fewer ports than their float32 products.
    const bool pairs = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
    return {.vnni = has("avx512_vnni"),
            .amx = has_amx("amx_int8"),
            .int16 = true,
            .pairs = pairs,
            .bfloat16 = at::hasMKLDNN() && (pairs || has_amx("amx_bf16")),
            .float16 = at::hasMKLDNN() && has_amx("amx_fp16")};
#else
    return {};
#endif
  }();
  return kUnits;
}

}  // namespace rankone::kernels::cpu
