#pragma once

#include <functional>

#include "engine/pieces.h"

// Looks at a group's matrices as a step sees them, and changes nothing.
namespace rankone::engine {

using BatchReader = std::function<void(const Job&, std::span<const Piece>)>;

/// Shows `read` every matrix of `slots` that follows a potential, in batches of one shape. The
/// slots belong to `group` and have their state.
void read_matrices(const Group& group, std::vector<Weight> slots, const LossScale& loss_scale,
                   const BatchReader& read);

/// A copy of each group in which a potential of the user's own has already been asked for the
/// coming step's directions, so that it throws before anything has changed. What is asked ahead is
/// kept in memory: once that would pass the scratch cap, the remaining weights wait for their turn.
/// So do those that ranks share. With no such potential, the result is empty.
std::vector<Group> with_directions_ahead(std::span<const Group> groups,
                                         const LossScale& loss_scale);

}  // namespace rankone::engine
