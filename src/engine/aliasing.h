#pragma once

#include <span>
#include <unordered_set>

#include "engine/group.h"

// Tensors that share memory. The passes take each tensor's elements to be its own.
namespace rankone::engine {

/// False if the strides show that no two elements are at one address.
bool may_overlap_itself(const at::Tensor& tensor);

/// Returns the weights that may share memory with another, and so must step one after the other.
/// It gives a weight a copy of a gradient that the step would overwrite, and throws if some state
/// is certain to be overwritten.
std::unordered_set<const Weight*> separate_aliases(std::span<Group> groups);

}  // namespace rankone::engine
