#pragma once

#include <exception>
#include <string>
#include <vector>

#include "engine/distributed/collectives.h"

namespace rankone::engine::distributed {

/// A collective. Unless all ranks give the same facts, each throws the same c10::ValueError, which
/// reads "rank 0 has <fact>, but rank 2 has <fact>". It waits for `device`, which it uses only if
/// the group takes no CPU tensors. A rank with a `refusal` tells the others of it, and throws it.
void check_agreement(Collectives& ranks, at::Device device, std::vector<std::string> facts,
                     const std::exception_ptr& refusal = nullptr);

/// "an error (<its message>)", as a fact.
std::string describe_error(const std::exception_ptr& error);

/// The same as part of a step, whose counts it adds to.
void check_agreement_in_step(Collectives& ranks, at::Device device,
                             const std::vector<std::string>& facts);

}  // namespace rankone::engine::distributed
