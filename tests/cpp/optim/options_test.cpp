// from_adamw, rates, AdamW's roles, and checkpoints whose routing is not the optimizer's.

#include <sstream>

#include "checks.h"
#include "rerouted.h"

namespace rankone::testing {
namespace {

using Rates = std::map<std::string, double>;

void expect_rates(const Optimizer& optimizer, const Rates& expected) {
  const Rates actual = optimizer.rates();
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, rate] : expected) EXPECT_NEAR(actual.at(name), rate, 1e-15) << name;
}

/// Loads `from` into `to`, and returns the warnings.
std::string hand_over(const Optimizer& from, Optimizer& to) {
  std::stringstream bytes;
  torch::save(from, bytes);
  return warnings_of([&] { torch::load(to, bytes); });
}

TEST(FromAdamW, IsThatAdamWBesideTheMatrixRule) {
  const auto tuned =
      torch::optim::AdamWOptions(4e-3).betas({0.8, 0.95}).eps(1e-6).weight_decay(0.2);
  const Model model(torch::kFloat64);
  const Model twin(torch::kFloat64);
  const Model matrices(torch::kFloat64);
  Muon ours = Muon::from_adamw(model, tuned, 0.02, MuonOptions().momentum(0.9));
  expect_rates(ours, {{"muon", 0.02}, {"adamw", 4e-3}});
  for (const auto& group : ours.param_groups()) EXPECT_EQ(group.options().get_lr(), 4e-3);
  torch::optim::AdamW adamw(twin.parameters(), tuned);
  Muon plain(matrices, MuonOptions(0.02).momentum(0.9).weight_decay(0.04));
  train(ours, model.parameters(), 1, 3);
  train(adamw, twin.parameters(), 1, 3);
  train(plain, matrices.parameters(), 1, 3);
  const auto is_as = [&](const Model& other, const char* name) {
    return close(model.named_parameters()[name], other.named_parameters()[name], 1e-12);
  };
  EXPECT_TRUE(is_as(twin, "table.weight"));
  EXPECT_TRUE(is_as(matrices, "hidden.weight"));
  EXPECT_GT(ROBN::from_adamw(model, tuned).rates().at("robn"), 0);
  auto unsupported = tuned;
  EXPECT_TRUE(
      mentions(error_of([&] { Muon::from_adamw(model, unsupported.amsgrad(true)); }), {"amsgrad"}));
}

ROBNOptions with_roles() {
  using Overrides = AdamWOverrides;
  return ROBNOptions(0.02).adamw(
      Overrides().lr(3e-3).embedding(Overrides().lr(0.1)).head(Overrides().weight_decay(0)));
}

TEST(Roles, KeepTheirProportionUnderAScheduler) {
  const Model model;
  ROBN optimizer(model, with_roles());
  for (auto& group : optimizer.param_groups()) group.options().set_lr(0.01);
  expect_rates(
      optimizer,
      {{"robn", 0.01}, {"adamw", 1.5e-3}, {"adamw/embedding", 0.05}, {"adamw/head", 1.5e-3}});
}

TEST(SavedRouting, MoreOrFewerGroupsLoadAndSaySoOnce) {
  for (const bool was_with_roles : {false, true}) {
    const Model model(torch::kBFloat16);
    const Model twin(torch::kBFloat16);
    ROBN original(model, was_with_roles ? with_roles() : ROBNOptions());
    ROBN resumed(twin, was_with_roles ? ROBNOptions() : with_roles());
    train(original, model.parameters(), 1, 2);
    for (const auto& item : twin.named_parameters()) {
      item->detach().copy_(model.named_parameters()[item.key()]);
    }
    EXPECT_TRUE(mentions(hand_over(original, resumed), {"checkpoint's routing"}));
    EXPECT_EQ(hand_over(original, resumed), "");
    train(original, model.parameters(), 3, 4);
    train(resumed, twin.parameters(), 3, 4);
    EXPECT_TRUE(identical(twin.parameters(), model.parameters()));
  }
}

TEST(SavedRouting, AReleasedArchiveContinuesAsItWouldHave) {
  torch::serialize::InputArchive archive;
  archive.load_from(RANKONE_FIXTURES "/rerouted_v1.pt");
  const auto stored = [&](const char* folder, size_t position) {
    torch::Tensor weight;
    archive.read(c10::str(folder, position), weight);
    return weight;
  };
  const rerouted::Network model;
  const Tensors weights = model.parameters();
  Muon optimizer(rerouted::groups_of(model), rerouted::options());
  for (size_t i = 0; i < weights.size(); ++i) weights[i].detach().copy_(stored("then/", i));
  EXPECT_TRUE(mentions(warnings_of([&] { optimizer.load(archive); }), {"checkpoint's routing"}));
  train(optimizer, weights, 3, 5);
  for (size_t i = 0; i < weights.size(); ++i) {
    EXPECT_TRUE(close(weights[i] - stored("then/", i), stored("later/", i) - stored("then/", i)));
  }
}

TEST(NewOptions, ResumeBitForBitAndLoadIntoAnotherStateDtype) {
  auto options = NorMuonOptions(0.02).beta2(0.9).cautious_decay(true).split_attention("heads");
  const Model model;
  const Model twin;
  NorMuon original(model, options.state_dtype(torch::kInt8));
  NorMuon resumed(twin, NorMuonOptions().state_dtype(torch::kInt8).split_attention("heads"));
  NorMuon wide(twin, NorMuonOptions().split_attention("heads"));
  train(original, model.parameters(), 1, 2);
  for (const auto& item : twin.named_parameters()) {
    item->detach().copy_(model.named_parameters()[item.key()]);
  }
  EXPECT_EQ(hand_over(original, resumed) + hand_over(original, wide), "");

  const torch::Tensor weight = twin.named_parameters()["hidden.weight"];
  const ParameterState& narrow = state_of(resumed, weight);
  EXPECT_EQ(narrow.momentum_buffer().scalar_type(), torch::kInt8);
  EXPECT_EQ(narrow.others().at("row_mean_square").numel(), 20);
  const torch::Tensor scales = narrow.others().at("momentum_buffer_scale").reshape({-1, 1});
  const torch::Tensor runs = narrow.momentum_buffer().reshape({scales.size(0), -1});
  EXPECT_TRUE(close(state_of(wide, weight).momentum_buffer(), (runs * scales).view_as(weight)));
  train(original, model.parameters(), 3, 4);
  train(resumed, twin.parameters(), 3, 4);
  EXPECT_TRUE(identical(twin.parameters(), model.parameters()));
}

TEST(NewOptions, ABadValueIsNamed) {
  const Model model;
  const auto refusal = [&](const NorMuonOptions& options) {
    return error_of([&] { const NorMuon optimizer(model, options); });
  };
  EXPECT_TRUE(mentions(refusal(NorMuonOptions().beta2(1)), {"beta2", "1"}));
  EXPECT_TRUE(
      mentions(refusal(NorMuonOptions().state_dtype(torch::kHalf)), {"state_dtype", "float16"}));
  EXPECT_TRUE(mentions(refusal(NorMuonOptions().split_attention("q")), {"split_attention", "'q'"}));
}

TEST(Wrappers, AGroupThatRepeatsTheOptimizersRateLeavesAdamWItsOwn) {
  const Model model;
  expect_rates(Muon({Group(model, MuonOptions(0.02))}, MuonOptions(0.02)),
               {{"muon", 0.02}, {"adamw", 1e-3}});
}

TEST(Wrappers, FlattenedMatricesAreRefused) {
  Muon optimizer({leaf(noise({4, 4}, 1))});
  optimizer.param_groups()[0].params() = {leaf(noise({16}, 1), noise({16}, 2))};
  EXPECT_TRUE(mentions(error_of([&] { optimizer.step(); }), {"flat vector"}));
}

}  // namespace
}  // namespace rankone::testing
