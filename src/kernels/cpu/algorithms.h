#pragma once

#include "kernels/cpu/panels.h"

// The CPU's side of Backend::iterate and of its two Hadamard members.
namespace rankone::kernels::cpu {

bool newton_schulz(const TallBatch& batch, const Iteration& iteration, Workspace& workspace);
bool hadamard(const TallBatch& batch, BandExchange exchange, std::span<const KeySource> keys,
              double eps, Workspace& workspace);

}  // namespace rankone::kernels::cpu
