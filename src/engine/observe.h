#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/group.h"

// The theory's quantities along a run. Nothing here changes a weight or its state.
namespace rankone::engine {

/// One matrix X after a step, with its momentum M, the step's look-ahead N and the step's basis.
/// y is weight_decay * X / shape_factor.
struct Observation {
  std::string name;        ///< The weight's, with "[block]" if that holds several matrices.
  double potential;        ///< K(M)
  double constraint;       ///< dual_norm(y), or NaN if the potential has none.
  double fenchel_gap;      ///< K(M) + <y, M>
  double gamma;            ///< K(N) + <y, N>
  double delta;            ///< <subgradient(N) - subgradient(M), N - M>
  double basis_variation;  ///< K(M) in the next step's basis, less K(M).
};

/// Call it right after `step`, with the same gradients. It describes each matrix that a potential
/// has moved, in the optimizer's order.
std::vector<Observation> observe(std::span<const Group> groups, const LossScale& loss_scale = {});

/// What the Lyapunov function adds to the loss: a multiple of each matrix's Fenchel gap, at the
/// learning rate and in the basis of the coming step.
double lyapunov_excess(std::span<const Group> groups);

}  // namespace rankone::engine
