#pragma once

#include <c10/util/BFloat16.h>

#include <cstdint>

#include "kernels/hadamard.h"
#include "kernels/passes.h"

// The single-threaded inner loops, compiled once for each ISA. Threads and containers stay outside
// them, so that no library code is ever compiled for an ISA that the CPU may lack.
namespace rankone::kernels::cpu {

/// Consecutive elements of a block.
struct Run {
  int64_t offset;
  int64_t packed_offset;
  int64_t count;
  int64_t place_shift;  ///< Block::shift_of their row.
};

/// Up to `panel_width` stored rows of one matrix of a TallBatch.
template <class T>
struct Band {
  T* data;
  int64_t index;
  int64_t rows;
  int64_t pitch;
  bool transposed;
};

/// A matrix cut into panels of `panel_width` columns, each row-major, and zero-padded to square
/// tiles. Both sides of a product read this layout, so nothing is repacked between products.
template <class T>
struct Panels {
  T* data;
  int64_t rows;  ///< A multiple of the panel width.
  int64_t count;
};

/// out = alpha left^T right + beta addend. With beta = 0 the addend is not read.
template <class T>
struct Product {
  Panels<T> out, left, right, addend;
  T alpha, beta;
};

struct Range {
  int64_t begin;
  int64_t end;
};

template <class T>
struct Loops {
  int64_t panel_width;

  /// Adds to `sum` if the pass measures.
  void (*run_pass)(Pass, const Block&, const PassArguments&, const Factors<T>&, Run,
                   SquareSum<double>& sum);

  void (*pack_band)(const Band<T>&, const Panels<T>&);
  void (*unpack_band)(const Band<T>&, const Panels<T>&);

  /// The tiles on and above the diagonal of a symmetric product, and their mirror images. Here and
  /// below, ranges count tiles.
  void (*symmetric_tiles)(const Product<T>&, Range rows, Range columns);
  /// tall = tall * square + beta * tall on some rows, through a buffer as large as those rows.
  void (*multiply_rows)(const Panels<T>& tall, const Panels<T>& square, T beta, Range rows,
                        T* buffer);

  /// panel = A^T panel.
  void (*hadamard_forward)(T* panel, const HadamardWindows&, uint64_t key);
  void (*row_factors)(const Panels<T>&, int64_t band, T eps, T* factors);
  /// panel = A diag(factors) panel.
  void (*hadamard_back)(T* panel, const HadamardWindows&, uint64_t key, const T* factors);
};

/// Products of bfloat16 operands with float32 sums. An operand is a panel of pairs: each element
/// holds the values of two neighbouring rows.
struct PairLoops {
  void (*widen)(const c10::BFloat16*, float*, int64_t count);
  void (*narrow)(const float*, c10::BFloat16*, int64_t count);
  /// Also rounds the panel itself.
  void (*pair_rows)(float* panel, int64_t rows, float* pairs);
  void (*symmetric_tiles)(const Product<float>&, Range rows, Range columns);
  /// tall = tall * (square + diag(diagonal)), for a rounded `tall` and a `square` of pairs.
  void (*multiply_rows)(const Panels<float>& tall, const Panels<float>& square,
                        const float* diagonal, Range rows, float* buffer);
};

struct Isa {
  const char* name;
  /// Whether these products beat ATen's. Where at::vec is narrow or emulated, they do not.
  bool has_fast_products;
  Loops<float> float32;
  Loops<double> float64;
  PairLoops pairs;  ///< To be called only if Units::pairs.
};

extern const Isa kIsaDEFAULT;
extern const Isa kIsaAVX2;
extern const Isa kIsaAVX512;

/// The level that torch chose, so ATEN_CPU_CAPABILITY moves both.
const Isa& current_isa();

/// What this CPU multiplies faster than float32, at that level.
struct Units {
  bool pairs;              ///< bfloat16, in our own tiles.
  bool bfloat16, float16;  ///< In ATen's products.
};

const Units& current_units();

template <class T>
const Loops<T>& current_loops() {
  if constexpr (std::is_same_v<T, float>) {
    return current_isa().float32;
  } else {
    return current_isa().float64;
  }
}

}  // namespace rankone::kernels::cpu
