#pragma once

#include "support.h"

// The run behind fixtures/rerouted_v1.pt, which holds it as the first release routed it.
namespace rankone::testing::rerouted {

struct Network : torch::nn::Module {
  Network() {
    namespace nn = torch::nn;
    register_module("down", nn::Conv2d(3, 6, 3));
    register_module("body", nn::Linear(6, 6));
    register_module("actor", nn::Linear(6, 6));
    register_module("norm", nn::LayerNorm(nn::LayerNormOptions({2, 3})));
    register_module("critic", nn::Linear(6, 1));
    register_module("last", nn::Conv2d(6, 3, 1));
    const torch::NoGradGuard no_grad;
    uint64_t seed = 0;
    for (auto& weight : parameters()) weight.copy_(noise(weight.sizes(), seed++));
  }
};

inline std::vector<Group> groups_of(const Network& model) {
  return {Group(model, MuonOptions().weight_decay(0.1))};
}

inline MuonOptions options() { return MuonOptions(0.02).ns_dtype(torch::kFloat32); }

}  // namespace rankone::testing::rerouted
