#pragma once

#include "kernels/cpu/panels.h"

// The CPU's side of Backend::iterate and of its two Hadamard members.
namespace rankone::kernels::cpu {

/// Where the arrays lie that an exchange reads from an element on: a hint for prefetching.
using ExchangeSources =
    c10::function_ref<std::array<const void*, 2>(bool produce, int64_t position, int64_t element)>;

bool newton_schulz(const TallBatch& batch, const Iteration& iteration, Workspace& workspace);
bool hadamard(const TallBatch& batch, BandExchange exchange, std::span<const KeySource> keys,
              double eps, Workspace& workspace, ExchangeSources sources = nullptr);

inline bool is_small_to_iterate(const TallBatch& batch) {
  return batch.rows * batch.columns * batch.columns <= (int64_t{1} << 22);
}

/// With one triangle the forms tie on squares. Close to that, the plain one needs less memory.
inline bool wins_in_gram_form(const TallBatch& batch) { return 8 * batch.rows > 9 * batch.columns; }

/// These two take a float32 batch, where Isa::has_fast_products.
void iterate_on_integers(const TallBatch& batch, const Iteration& iteration, Workspace& workspace);
/// Returns false, and changes nothing, unless the shorter side fits one panel.
bool iterate_on_thin(const TallBatch& batch, const Iteration& iteration, Workspace& workspace);

}  // namespace rankone::kernels::cpu
