#include "linalg/newton_schulz.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "kernels/cpu/products.h"
#include "linalg/aten_products.h"
#include "linalg/backend.h"
#include "linalg/checks.h"
#include "linalg/normalize.h"
#include "linalg/plain_math.h"

namespace rankone {
namespace linalg {
namespace {

constexpr int64_t kMostSteps = 99;

// Keller Jordan's Muon.
constexpr std::array<Quintic, 1> kJordan{{{3.4445, -4.7750, 2.0315}}};
// Amsel et al. 2025, with a safety factor of 1.05.
constexpr std::array<Quintic, 6> kPolarExpress{{{7.892583, -20.383014, 13.555306},
                                                {3.911485, -2.546464, 0.426899},
                                                {3.760658, -2.512819, 0.432365},
                                                {3.160400, -2.149650, 0.399637},
                                                {2.191097, -1.441662, 0.328146},
                                                {1.875, -1.25, 0.375}}};

std::span<const Quintic> coefficient_list(const NewtonSchulzCoefficients& coefficients) {
  const auto* name = std::get_if<std::string>(&coefficients);
  if (name == nullptr) return std::get<std::vector<Quintic>>(coefficients);
  if (*name == "jordan") return kJordan;
  TORCH_CHECK_VALUE(*name == "polar_express",
                    "ns_coefficients must be 'jordan', 'polar_express', a triple or a list of "
                    "triples, but got '",
                    *name, "'");
  return kPolarExpress;
}

/// The iteration, over either kind of products. A segment of several steps is the Gram form: it
/// works on the small squares alone and touches Y once, at its end. Rounding gives R slightly
/// negative eigenvalues that each step multiplies by about a^2, so segments are short.
template <class Products>
void run_steps(Products& products, const NewtonSchulzOptions& options, bool gram_form) {
  const std::span<const Quintic> list = coefficient_list(options.coefficients);
  auto r = products.new_square();
  auto z = products.new_square();
  auto q = gram_form ? products.new_square() : decltype(r){};
  auto spare = gram_form ? products.new_square() : decltype(r){};

  for (int64_t begin = 0; begin < options.steps;) {
    const int64_t longest = begin == 0 ? 2 : 3;
    const int64_t end = std::min(options.steps, begin + (gram_form ? longest : 1));
    products.gram(r);
    for (int64_t step = begin; step < end; ++step) {
      const auto [a, b, c] = list[std::min<size_t>(step, list.size() - 1)];
      // Z is kept without its aI, which each product adds before it rounds.
      products.symmetric(z, r, r, c, r, b);
      if (end - begin == 1) {
        products.multiply(z, a);
        break;
      }
      if (step == begin) {
        products.shifted(q, z, a);
      } else {
        products.symmetric(spare, q, z, 1, q, a);
        std::swap(q, spare);
      }
      if (step + 1 == end) {
        products.multiply(q, 0);
      } else {
        products.symmetric(spare, r, z, 1, r, a);
        products.symmetric(r, z, spare, 1, spare, a);
      }
    }
    begin = end;
  }
}

template <class Products, class T, class... Arguments>
bool run_on_panels(const kernels::TallBatch& batch, const kernels::cpu::PanelBatch<T>& matrices,
                   const NewtonSchulzOptions& options, bool gram_form,
                   kernels::Workspace& workspace, Arguments... arguments) {
  if (!matrices.fits()) return false;
  const bool is_small = batch.rows * batch.columns * batch.columns <= (int64_t{1} << 22);
  matrices.for_each(
      is_small,
      [&](int64_t threads) {
        return Products::spare_elements(matrices, gram_form ? 4 : 2, threads);
      },
      workspace,
      [&](const kernels::cpu::PackedMatrix<T>& matrix) {
        Products products(matrix, arguments...);
        run_steps(products, options, gram_form);
      });
  return true;
}

template <class T>
bool iterate_on_panels(const kernels::TallBatch& batch, const NewtonSchulzOptions& options,
                       kernels::Workspace& workspace) {
  using namespace kernels::cpu;
  // With one triangle the forms tie on squares. Close to that, the plain one needs less memory.
  const bool gram_form = 8 * batch.rows > 9 * batch.columns;
  return run_on_panels<PanelProducts<T>>(batch, PanelBatch<T>(batch), options, gram_form,
                                         workspace);
}

bool iterate_on_pairs(const kernels::TallBatch& batch, const NewtonSchulzOptions& options,
                      kernels::Workspace& workspace) {
  using namespace kernels::cpu;
  const auto convert = [&](bool produce, int64_t position, int64_t begin, int64_t end,
                           void* buffer) {
    auto* stored =
        static_cast<c10::BFloat16*>(batch.data) + (position * batch.rows * batch.columns) + begin;
    if (produce) return current_isa().pairs.widen(stored, static_cast<float*>(buffer), end - begin);
    current_isa().pairs.narrow(static_cast<float*>(buffer), stored, end - begin);
  };
  // The Gram form's squares stay in float32, at half the rate, so it wins only past 11:4.
  const bool gram_form = 4 * batch.rows > 11 * batch.columns;
  return run_on_panels<PairProducts>(batch, PanelBatch<float>(batch, convert), options, gram_form,
                                     workspace, !gram_form);
}

}  // namespace

void check_options(const NewtonSchulzOptions& options) {
  TORCH_CHECK_VALUE(options.steps >= 0 && options.steps <= kMostSteps,
                    "ns_steps must be from 0 to ", kMostSteps, ", but got ", options.steps);
  check_non_negative("eps", options.eps);
  const std::span<const Quintic> list = coefficient_list(options.coefficients);
  TORCH_CHECK_VALUE(!list.empty(), "ns_coefficients must hold at least one triple, but got none");
  for (const Quintic& quintic : list) {
    for (const double value : quintic) {
      TORCH_CHECK_VALUE(std::isfinite(value), "ns_coefficients must be finite, but got ", value);
    }
  }
  const at::ScalarType dtype = options.dtype.value_or(at::kFloat);
  TORCH_CHECK_VALUE(
      dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 || dtype == at::kHalf,
      "ns_dtype must be float32, float64, bfloat16 or float16, but got ", dtype);
}

at::ScalarType iteration_dtype(const NewtonSchulzOptions& options, const at::Tensor& like,
                               int64_t side) {
  if (like.scalar_type() == at::kDouble) return at::kDouble;
  if (options.dtype) return *options.dtype;
  if (like.is_cuda()) return at::kHalf;
  // Below this, faster products do not make up for converting, or for ATen's cost per product.
  const int64_t shortest_side = kernels::cpu::has_fast_pairs() ? 64 : 256;
  const bool use_matrix_units =
      like.is_cpu() && side >= shortest_side && cpu_has_matrix_units(at::kBFloat16);
  return use_matrix_units ? at::kBFloat16 : at::kFloat;
}

at::Tensor iterate(at::Tensor batch, const NewtonSchulzOptions& options,
                   kernels::Workspace& workspace) {
  const at::ScalarType dtype = batch.scalar_type();
  if (options.fused && batch.is_cpu() && kernels::cpu::current_isa().has_fast_products) {
    const kernels::TallBatch tall = tall_batch(batch);
    if (dtype == at::kFloat && iterate_on_panels<float>(tall, options, workspace)) return batch;
    if (dtype == at::kDouble && iterate_on_panels<double>(tall, options, workspace)) return batch;
    if (dtype == at::kBFloat16 && kernels::cpu::has_fast_pairs() &&
        iterate_on_pairs(tall, options, workspace))
      return batch;
  }
  // With full products the Gram form wins past 3:2. bfloat16 has too few digits for it.
  const auto [short_side, long_side] = std::minmax({batch.size(1), batch.size(2)});
  const bool gram_form = dtype != at::kBFloat16 && 2 * long_side > 3 * short_side;
  AtenProducts products(std::move(batch));
  run_steps(products, options, gram_form);
  return products.result();
}

}  // namespace linalg

at::Tensor orthogonalize(const at::Tensor& m, const NewtonSchulzOptions& options) {
  linalg::check_options(options);
  linalg::check_supported(m, "the input of orthogonalize");
  TORCH_CHECK_VALUE(m.dim() >= 2, "orthogonalize needs at least 2 dimensions, but got shape ",
                    m.sizes());
  const linalg::PlainMathGuard guard;
  if (m.numel() == 0) return m.clone();
  const at::ScalarType dtype =
      linalg::iteration_dtype(options, m, std::min(m.size(-2), m.size(-1)));
  const at::ScalarType norm_dtype = linalg::math_dtype(promoteTypes(m.scalar_type(), dtype));
  at::Tensor batch = linalg::normalize_matrices(m.to(norm_dtype), options.eps)
                         .to(dtype)
                         .contiguous()
                         .view({-1, m.size(-2), m.size(-1)});
  linalg::Scratch scratch(m.device());
  return linalg::iterate(std::move(batch), options, scratch).view(m.sizes()).to(m.scalar_type());
}

}  // namespace rankone
