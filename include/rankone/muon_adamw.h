#pragma once

#include <rankone/optimizers.h>
#include <torch/optim/adamw.h>

namespace rankone {

/// torch::optim::AdamW, with Muon on the hidden matrices: Muon::from_adamw as a class. Its groups
/// hold AdamWOptions, so a loop that casts to those and sets them stays as it is.
///
/// Embeddings, output layers, norms and biases stay on AdamW, with no decay on vectors. The hidden
/// matrices follow the same schedule at a rate of their own, and decay as much in a step as before.
///
///     // torch::optim::AdamW optimizer(model->parameters(), tuned);
///     rankone::MuonAdamW optimizer(*model, tuned);
///
/// Pass `*model` and not `model->parameters()`. C++ cannot find the module that owns a tensor, and
/// shapes alone do not tell an embedding from a hidden matrix.
class MuonAdamW : public Optimizer {
 public:
  using AdamWOptions = torch::optim::AdamWOptions;

  /// `adamw` holds the settings that you tuned; amsgrad is refused. The matrices step at
  /// `matrix_lr` when the schedule is at AdamW's lr. Left empty, it follows from the highest lr so
  /// far, as docs/matrix-rate.md describes. `muon` holds the matrices' other settings, such as
  /// `momentum`.
  explicit MuonAdamW(const Parameters& params, const AdamWOptions& adamw = {},
                     std::optional<double> matrix_lr = {}, const MuonOptions& muon = {})
      : MuonAdamW(std::vector{Group(params)}, adamw, matrix_lr, muon) {}
  /// The same for libtorch's groups, whose tensors are routed by their shapes alone.
  explicit MuonAdamW(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                     const AdamWOptions& adamw = {}, std::optional<double> matrix_lr = {},
                     const MuonOptions& muon = {})
      : MuonAdamW(as_groups(groups), adamw, matrix_lr, muon) {}
  /// The same for groups of modules or named parameters.
  explicit MuonAdamW(const std::vector<Group>& groups, const AdamWOptions& adamw = {},
                     std::optional<double> matrix_lr = {}, const MuonOptions& muon = {})
      : rankone::Optimizer(groups, joined(adamw, matrix_lr, muon), /*holds_adamws=*/true) {}

 private:
  static MuonOptions joined(const AdamWOptions& adamw, std::optional<double> matrix_lr,
                            MuonOptions muon) {
    take_from_adamw(muon, adamw, matrix_lr);
    return muon;
  }
};

}  // namespace rankone
