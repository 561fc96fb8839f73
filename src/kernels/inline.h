#pragma once

// Shared arithmetic is always inlined: an out-of-line copy built for one ISA could otherwise be
// linked into the code of another.
#ifdef __CUDACC__
#define RANKONE_INLINE __host__ __device__ __forceinline__
#define RANKONE_LAMBDA
#else
#define RANKONE_INLINE inline __attribute__((always_inline))
#define RANKONE_LAMBDA __attribute__((always_inline))
#endif

// Arrays stay in registers only if the loops over them are unrolled.
#if defined(__CUDA_ARCH__) || defined(__clang__)
#define RANKONE_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define RANKONE_UNROLL
#else
#define RANKONE_UNROLL _Pragma("GCC unroll 32")
#endif

#include <cstdint>

namespace rankone::kernels {

RANKONE_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
RANKONE_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
RANKONE_INLINE constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

}  // namespace rankone::kernels
