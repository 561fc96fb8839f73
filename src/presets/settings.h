#pragma once

#include <rankone/orthogonalize.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/group.h"

namespace rankone::optim {

/// One rule's settings under their public names. A rule reads only the fields that it has.
struct RuleSettings {
  /// "normalizedsgd", "lion", "muon", "snsu", "robn", "lionk", "adamw", or OAM's "attention" and
  /// "adam".
  std::string rule;
  double lr_ratio = 1;
  double weight_decay = 0;
  double momentum = 0;  ///< normalizedsgd, muon, snsu, robn
  bool nesterov = true;
  std::array<double, 2> betas{};  ///< lion, lionk, adamw, adam
  double eps = 0;                 ///< all but lion, lionk and attention
  int64_t ns_steps = 5;           ///< muon, snsu, attention
  NewtonSchulzCoefficients ns_coefficients = "jordan";
  std::optional<at::ScalarType> ns_dtype;
  std::optional<std::string> adjust_lr_fn;     ///< muon, snsu, lionk; empty means "original"
  int64_t blocks = 2;                          ///< snsu
  std::string basis = "hadamard";              ///< robn
  double attention_momentum = 0;               ///< attention
  bool bias_correction = false;                ///< adam; adamw always corrects
  std::shared_ptr<const Potential> potential;  ///< lionk
};

struct GroupSettings {
  std::vector<RuleSettings> rules;  ///< One, or one for each part of `split`.
  double lr = 0;
  std::vector<int64_t> split;
  std::optional<std::string> layout;  ///< "flatten" or "stack"
  bool transposed = false;
  bool maximize = false;
  std::optional<bool> fused;
  bool stochastic_rounding = true;
  int64_t seed = 0;
  int64_t warmup_steps = 0;
  std::optional<double> max_grad_norm;
};

/// The presets: turns named settings into the engine's terms, with no slots yet. A bad setting
/// throws c10::ValueError with its name and value.
engine::Group make_group(const GroupSettings& settings);

}  // namespace rankone::optim
