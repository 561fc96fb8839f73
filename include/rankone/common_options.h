#pragma once

#include <rankone/detail/option_values.h>
#include <rankone/orthogonalize.h>
#include <rankone/potential.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

// A chained setter and a getter, like TORCH_ARG, except that the options remember what was set.
#define RANKONE_OPTION(Type, name)                                \
  Self& name(Type value) { return set(#name, std::move(value)); } \
  Type name() const { return values_.get<Type>(#name); }

// momentum: the share of the gradients' running mean that a step keeps, from 0 to below 1.
// nesterov: whether the direction is taken from that mean mixed once more with the gradient.
#define RANKONE_MOMENTUM_OPTIONS   \
  RANKONE_OPTION(double, momentum) \
  RANKONE_OPTION(bool, nesterov)

// split_attention: "qkv" treats the query, key and value of a fused projection as three matrices.
// "heads" cuts those three, fused or not, into one matrix for each head.
#define RANKONE_MATRIX_OPTIONS RANKONE_OPTION(std::optional<std::string>, split_attention)

// ns_steps, ns_dtype and ns_coefficients: the fields of NewtonSchulzOptions, in orthogonalize.h.
#define RANKONE_NEWTON_SCHULZ_OPTIONS                                   \
  RANKONE_OPTION(int64_t, ns_steps)                                     \
  RANKONE_OPTION(std::optional<at::ScalarType>, ns_dtype)               \
  RANKONE_OPTION(NewtonSchulzCoefficients, ns_coefficients)             \
  Self& ns_coefficients(Quintic all) { return ns_coefficients({all}); } \
  Self& ns_coefficients(std::initializer_list<Quintic> steps) {         \
    return ns_coefficients(std::vector<Quintic>(steps));                \
  }

namespace rankone {

class Optimizer;

/// The decay rates of two running means, each from 0 to below 1.
using Betas = std::tuple<double, double>;

/// Settings for the weights that get AdamW beside a matrix rule. What is not set keeps its default:
/// the optimizer's lr up to 1e-3, torch's betas and eps, and the optimizer's weight_decay, except
/// that vectors do not decay. A weight_decay that is set here reaches vectors too.
///
///     using rankone::AdamWOverrides;
///     const auto adamw = AdamWOverrides().lr(3e-3).embedding(AdamWOverrides().lr(0.1));
///     rankone::Muon optimizer(*model, rankone::MuonOptions(0.02).adamw(adamw));
class AdamWOverrides {
  using Self = AdamWOverrides;

 public:
  RANKONE_OPTION(double, lr)
  RANKONE_OPTION(Betas, betas)
  RANKONE_OPTION(double, eps)
  RANKONE_OPTION(double, weight_decay)

  /// Settings for embeddings, position tables, learned tokens, and a head that is tied to one.
  Self& embedding(const AdamWOverrides& overrides) { return set_role("embedding.", overrides); }
  /// Settings for the other output layers.
  Self& head(const AdamWOverrides& overrides) { return set_role("head.", overrides); }
  /// Settings for all else that gets AdamW, such as biases and norms.
  Self& vector(const AdamWOverrides& overrides) { return set_role("vector.", overrides); }

 private:
  template <class>
  friend class CommonOptions;

  Self& set(const std::string& key, c10::IValue value) {
    values_.set(key, std::move(value));
    return *this;
  }

  Self& set_role(const std::string& prefix, const AdamWOverrides& overrides) {
    for (const auto& [key, value] : detail::Values(overrides.values_.given)) {
      TORCH_CHECK_VALUE(key.find('.') == std::string::npos, "AdamW's roles do not nest, but got ",
                        prefix, key);
      set(prefix + key, value);
    }
    return *this;
  }

  detail::OptionValues values_{"AdamW"};
};

/// The options of any rankone optimizer, or of one of its groups. A group's options hold what was
/// set on them; the optimizer's supply the rest.
class Options : public torch::optim::OptimizerOptions {
 public:
  double get_lr() const override { return values_.get<double>("lr"); }
  void set_lr(double lr) override { values_.set("lr", lr); }

 protected:
  explicit Options(std::string_view optimizer) : values_(optimizer) {}

  detail::OptionValues values_;

 private:
  friend class Optimizer;
};

/// The options that every optimizer has. A call with a value sets the option and can be chained,
/// and a call without one reads it. The optimizer checks the values, and throws a c10::Error that
/// names a bad one.
///
///     const auto options = rankone::MuonOptions(0.02).weight_decay(0.01).cautious_decay(true);
///     const double momentum = options.momentum();  // not set, so the default
template <class Derived>
class CommonOptions : public Options {
 protected:
  using Self = Derived;

  template <class T>
  Self& set(const std::string& key, T value) {
    values_.set(key, std::move(value));
    return static_cast<Self&>(*this);
  }

 public:
  // NOLINTBEGIN(bugprone-crtp-constructor-accessibility): each struct inherits these.
  CommonOptions() : Options(Derived::kName) {}
  /* implicit */ CommonOptions(double lr) : CommonOptions() { values_.set("lr", lr); }
  // NOLINTEND(bugprone-crtp-constructor-accessibility)

  /// The rate of the optimizer's own rule; under OAM and `from_adamw`, that of Adam. The other
  /// rule follows it by a ratio, so one schedule moves both.
  RANKONE_OPTION(double, lr)
  /// Decoupled decay: a step multiplies a weight by 1 - lr * weight_decay.
  RANKONE_OPTION(double, weight_decay)
  /// Climbs the gradient instead of descending it.
  RANKONE_OPTION(bool, maximize)
  /// True requires rankone's kernels, and false keeps to plain ATen. Empty takes the kernels on a
  /// CPU and ATen elsewhere.
  RANKONE_OPTION(std::optional<bool>, fused)
  /// Rounds bfloat16 and float16 weights at random, so that steps below their spacing still add up.
  /// It is on unless set to false.
  bool stochastic_rounding() const { return values_.find("stochastic_rounding") != false; }
  Self& stochastic_rounding(bool value) { return set("stochastic_rounding", value); }
  /// Picks ROBN's bases and the noise of stochastic rounding. torch's generator is never used.
  RANKONE_OPTION(int64_t, seed)
  /// Decays an entry only where the update also shrinks it (Chen et al. 2025).
  RANKONE_OPTION(bool, cautious_decay)
  /// kBFloat16 or kInt8 stores the momentum in less memory. Second moments stay float32.
  RANKONE_OPTION(std::optional<at::ScalarType>, state_dtype)
  /// For Lion and LionK, beta1 and beta2 of the step in optimizers.h. For OAM, and a group whose
  /// rule is "adamw", Adam's betas. The other optimizers have `momentum` instead.
  RANKONE_OPTION(Betas, betas)
  /// The least norm that a matrix is divided by. For ROBN it is added to each row's norm. For OAM,
  /// and a group whose rule is "adamw", it is Adam's eps. Lion and LionK have none of their own.
  RANKONE_OPTION(double, eps)

  /// Settings for the weights that get AdamW. OAM refuses them, since its own are Adam's.
  Self& adamw(const AdamWOverrides& overrides) {
    values_.adamw = overrides.values_.given;
    return static_cast<Self&>(*this);
  }

  /// Overrides routing: "adamw", or the optimizer's name in lower case; for OAM "attention" or
  /// "adam". A list names one rule for each part of `split`. Empty leaves the choice to routing.
  RANKONE_OPTION(std::vector<std::string>, rule)
  Self& rule(const std::string& name) { return rule({name}); }
  Self& rule(std::initializer_list<std::string> names) { return rule(std::vector(names)); }
  /// How a weight of three or more dimensions is read. "flatten" makes it one matrix, shaped (first
  /// dimension, rest). "stack" reads its last two dimensions as matrices, as for experts.
  RANKONE_OPTION(std::optional<std::string>, layout)
  /// The output sizes of a fused weight's parts, each of which then steps as a matrix of its own.
  RANKONE_OPTION(std::vector<int64_t>, split)
  /// Whether matrices are stored as (in, out).
  RANKONE_OPTION(bool, transposed)
  /// Scales the group's rates. Beside a `rule`, that rule steps at lr * lr_ratio.
  RANKONE_OPTION(double, lr_ratio)

  std::unique_ptr<torch::optim::OptimizerOptions> clone() const override {
    return std::make_unique<Derived>(static_cast<const Derived&>(*this));
  }
};

}  // namespace rankone
