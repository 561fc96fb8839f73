#pragma once

#include <string>
#include <vector>

#include "engine/distributed/collectives.h"

namespace rankone::engine::distributed {

/// A collective. Unless all ranks give the same facts, each throws the same c10::ValueError, which
/// reads "rank 0 has <fact>, but rank 2 has <fact>". It waits for `device`, which it uses only if
/// the group takes no CPU tensors.
void check_agreement(Collectives& ranks, at::Device device, const std::vector<std::string>& facts);

/// The same as part of a step, whose counts it adds to.
void check_agreement_in_step(Collectives& ranks, at::Device device,
                             const std::vector<std::string>& facts);

}  // namespace rankone::engine::distributed
