#pragma once

#include <ATen/core/Tensor.h>
#include <rankone/common_options.h>
#include <torch/ordered_dict.h>

#include <initializer_list>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace torch::nn {
class Module;
}

namespace rankone {

namespace frontend {
struct Weight;
}

/// What to optimize. It converts from each of these, so you need not name it:
///
///     rankone::Muon a(*model);                     // routed by layer types, names and shapes
///     rankone::Muon b(model->named_parameters());  // by names and shapes
///     rankone::Muon c({first, second});            // by shapes alone
///
/// Prefer the module: by its shape alone, an embedding looks like a hidden matrix.
class Parameters {
 public:
  /* implicit */ Parameters(const torch::nn::Module& module);
  /* implicit */ Parameters(const torch::OrderedDict<std::string, at::Tensor>& named);
  /* implicit */ Parameters(const std::vector<at::Tensor>& tensors);
  /* implicit */ Parameters(std::initializer_list<at::Tensor> tensors)
      : Parameters(std::vector(tensors)) {}

 private:
  friend class Optimizer;

  std::shared_ptr<const std::vector<frontend::Weight>> weights_;
};

/// Like torch::optim::OptimizerParamGroup, but it keeps the layers and names that routing reads.
/// A group's options hold only what you set on them, and the optimizer's supply the rest.
///
///     using rankone::MuonOptions;
///     rankone::Muon optimizer({{*body, MuonOptions()}, {*head, MuonOptions().rule("adamw")}},
///                             MuonOptions(0.02));
class Group {
 public:
  /* implicit */ Group(Parameters params) : params_(std::move(params)) {}
  Group(Parameters params, const torch::optim::OptimizerOptions& options)
      : params_(std::move(params)), options_(options.clone()) {}

 private:
  friend class Optimizer;

  Parameters params_;
  std::shared_ptr<const torch::optim::OptimizerOptions> options_;
};

}  // namespace rankone
