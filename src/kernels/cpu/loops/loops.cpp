// Compiled once for each ISA, with CPU_CAPABILITY naming it.

#include "kernels/cpu/loops/hadamard.h"
#include "kernels/cpu/loops/passes.h"
#include "kernels/cpu/loops/products.h"
#ifdef CPU_CAPABILITY_AVX512
#include "kernels/cpu/loops/pairs.h"
#endif

namespace rankone::kernels::cpu {
namespace {

template <class T>
constexpr Loops<T> make_loops() noexcept {
  namespace loops = CPU_CAPABILITY;
  return {.panel_width = loops::kTile<T>,
          .run_pass = loops::run_pass<T>,
          .pack_band = loops::move_band<true, T>,
          .unpack_band = loops::move_band<false, T>,
          .symmetric_tiles = loops::symmetric_tiles<T>,
          .multiply_rows = loops::multiply_rows<T>,
          .hadamard_forward = loops::hadamard_forward<T>,
          .row_factors = loops::row_factors<T>,
          .hadamard_back = loops::hadamard_back<T>};
}

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
constexpr bool kHasFastProducts = true;
#else
constexpr bool kHasFastProducts = false;
#endif

#ifdef CPU_CAPABILITY_AVX512
constexpr PairLoops kPairLoops{.widen = AVX512::convert<c10::BFloat16, float>,
                               .narrow = AVX512::convert<float, c10::BFloat16>,
                               .pair_rows = AVX512::pair_rows,
                               .symmetric_tiles = AVX512::symmetric_tiles<float, AVX512::Pairs>,
                               .multiply_rows = AVX512::multiply_rows_by_pairs};
#else
constexpr PairLoops kPairLoops{};
#endif

}  // namespace

const Isa C10_CONCATENATE(kIsa, CPU_CAPABILITY){
    RANKONE_ISA_NAME, kHasFastProducts, make_loops<float>(), make_loops<double>(), kPairLoops};

}  // namespace rankone::kernels::cpu
