// Trains a small classifier with Muon to tell three interleaved spirals apart.

#include <rankone/rankone.h>
#include <torch/torch.h>

#include <cstdlib>
#include <iostream>
#include <numbers>
#include <utility>

namespace {

constexpr int64_t kClasses = 3;
constexpr int64_t kWidth = 64;
constexpr int kSteps = 200;

std::pair<torch::Tensor, torch::Tensor> spirals(int64_t count) {
  const auto labels = torch::randint(kClasses, {count}, torch::kInt64);
  const auto radius = 0.2 + torch::rand({count});
  const auto angle = 6 * radius + 2 * std::numbers::pi / kClasses * labels;
  return {torch::stack({radius * angle.cos(), radius * angle.sin()}, 1), labels};
}

}  // namespace

int main() {
  namespace nn = torch::nn;
  torch::manual_seed(0);
  nn::Sequential model({{"input", nn::Linear(2, kWidth)},
                        {"act1", nn::GELU()},
                        {"hidden", nn::Linear(kWidth, kWidth)},
                        {"act2", nn::GELU()},
                        {"head", nn::Linear(kWidth, kClasses)}});

  rankone::Muon optimizer(*model, rankone::MuonOptions(0.03).weight_decay(0.01).adamw(
                                      rankone::AdamWOverrides().lr(1e-2)));
  torch::optim::StepLR scheduler(optimizer, /*step_size=*/50, /*gamma=*/0.5);
  std::cout << optimizer.routing() << '\n';

  const auto [held_out, held_out_labels] = spirals(1024);
  const auto validation_loss = [&] {
    const torch::NoGradGuard no_grad;
    return nn::functional::cross_entropy(model->forward(held_out), held_out_labels).item<double>();
  };

  const double initial_loss = validation_loss();
  for (int step = 1; step <= kSteps; ++step) {
    const auto [points, labels] = spirals(128);
    optimizer.zero_grad();
    nn::functional::cross_entropy(model->forward(points), labels).backward();
    optimizer.step();
    scheduler.step();
  }
  const double final_loss = validation_loss();

  std::cout << "validation loss " << initial_loss << " -> " << final_loss << '\n';
  return final_loss < initial_loss / 4 ? EXIT_SUCCESS : EXIT_FAILURE;
}
