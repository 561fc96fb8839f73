#pragma once

#include <ATen/core/Tensor.h>
#include <torch/ordered_dict.h>

#include "routing/facts.h"

namespace torch::nn {
class Module;
}

// Writes down what can be seen of a model, for src/routing/ to decide on.
namespace rankone::frontend {

struct Weight {
  at::Tensor param;
  routing::Facts facts;
};

/// Each of these lists a tensor once, in order.
std::vector<Weight> read_weights(const torch::nn::Module& module);
std::vector<Weight> read_weights(const torch::OrderedDict<std::string, at::Tensor>& named);
std::vector<Weight> read_weights(const std::vector<at::Tensor>& tensors);

}  // namespace rankone::frontend
