// The table of cases that tests/python/routing/test_routing_cases.py reads too.

#include <gtest/gtest.h>
#include <torch/torch.h>

#include <fstream>
#include <map>
#include <sstream>

#include "frontend/facts.h"
#include "routing/route.h"

namespace rankone::routing {
namespace {

namespace nn = torch::nn;

struct Case {
  std::string optimizer, source, title;
  std::vector<std::string> lines;
};

std::vector<Case> read_cases() {
  std::vector<Case> cases;
  std::ifstream file(RANKONE_CASES);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("==")) {
      Case& added = cases.emplace_back();
      std::istringstream(line.substr(2)) >> added.optimizer >> added.source >> added.title;
    } else if (!line.empty() && line.front() != '#') {
      cases.back().lines.push_back(line);
    }
  }
  return cases;
}

/// Adds the layer or tensor, and returns its weight.
torch::Tensor add(nn::Module& holder, const std::string& path, const std::string& kind,
                  const Shape& n) {
  if (const size_t dot = path.find('.'); dot != std::string::npos) {
    const std::string name = path.substr(0, dot);
    if (!holder.named_children().contains(name)) {
      holder.register_module(name, std::make_shared<nn::Module>());
    }
    return add(*holder.named_children()[name], path.substr(dot + 1), kind, n);
  }
  const auto weight_of = [&](const auto& layer) {
    return holder.register_module(path, layer)->parameters().front();
  };
  if (kind == "Tensor") return holder.register_parameter(path, torch::zeros(n));
  if (kind == "Linear") return weight_of(nn::Linear(n[0], n[1]));
  if (kind == "Embedding") return weight_of(nn::Embedding(n[0], n[1]));
  if (kind == "LayerNorm") return weight_of(nn::LayerNorm(nn::LayerNormOptions(n)));
  if (kind == "MultiheadAttention") return weight_of(nn::MultiheadAttention(n[0], n[1]));
  if (kind == "Conv1d")
    return weight_of(nn::Conv1d(nn::Conv1dOptions(n[0], n[1], n[2]).groups(n[3])));
  if (kind == "Conv2d")
    return weight_of(nn::Conv2d(nn::Conv2dOptions(n[0], n[1], n[2]).groups(n[3])));
  TORCH_CHECK(kind == "ConvTranspose2d", "unknown layer ", kind);
  return weight_of(nn::ConvTranspose2d(nn::ConvTranspose2dOptions(n[0], n[1], n[2]).groups(n[3])));
}

std::string text_of(const Treatment& treatment) {
  std::string text = c10::Join("/", treatment.rules);
  if (treatment.layout) text += ' ' + *treatment.layout;
  if (treatment.transposed) text += " transposed";
  if (!treatment.split.empty()) text += ' ' + c10::Join(",", treatment.split);
  return text;
}

Request request_of(const Case& tested) {
  if (tested.optimizer == "OAM") return {Takes::QueryAndKey, "attention", "adam"};
  return {Takes::HiddenMatrices, "muon", "adamw"};
}

class RoutingCases : public ::testing::TestWithParam<Case> {};

TEST_P(RoutingCases, EachWeightGetsItsRoute) {
  nn::Module model;
  std::map<const void*, std::string> expected;
  for (const std::string& line : GetParam().lines) {
    std::istringstream words(line);
    std::string path, kind;
    words >> path >> kind;
    const Shape sizes(std::istream_iterator<int64_t>(words), {});
    expected[add(model, path, kind, sizes).unsafeGetTensorImpl()] =
        line.substr(line.find("-> ") + 3);
  }
  const auto weights = GetParam().source == "module"
                           ? frontend::read_weights(model)
                           : frontend::read_weights(model.named_parameters());
  std::vector<Facts> facts(weights.size());
  std::ranges::transform(weights, facts.begin(), &frontend::Weight::facts);
  for (const auto& [treatment, members] : route(facts, request_of(GetParam())).groups) {
    for (const Member& member : members) {
      const auto wanted = expected.extract(weights[member.position].param.unsafeGetTensorImpl());
      if (!wanted) continue;
      EXPECT_EQ(text_of(treatment), wanted.mapped()) << facts[member.position].name;
    }
  }
  EXPECT_TRUE(expected.empty());
}

INSTANTIATE_TEST_SUITE_P(Table, RoutingCases, ::testing::ValuesIn(read_cases()),
                         [](const auto& info) { return info.param.title; });

}  // namespace
}  // namespace rankone::routing
