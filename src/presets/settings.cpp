#include "presets/settings.h"

#include <rankone/potentials.h>

#include <cmath>

#include "linalg/checks.h"

namespace rankone::optim {
namespace {

using linalg::check_non_negative;

double checked_fraction(std::string_view name, double value) {
  TORCH_CHECK_VALUE(value >= 0 && value < 1, name, " must be at least 0 and below 1, but got ",
                    value);
  return value;
}

engine::ShapeFactor shape_factor_of(const std::optional<std::string>& name) {
  if (!name || name == "original") return engine::ShapeFactor::Original;
  if (name == "match_rms_adamw") return engine::ShapeFactor::MatchRmsAdamW;
  if (name == "spectral_unclamped") return engine::ShapeFactor::SpectralUnclamped;
  TORCH_CHECK_VALUE(name == "none",
                    "adjust_lr_fn must be 'original', 'match_rms_adamw', 'spectral_unclamped' or "
                    "'none', but got '",
                    *name, "'");
  return engine::ShapeFactor::None;
}

engine::Layout layout_of(const std::optional<std::string>& name) {
  if (!name) return engine::Layout::Unset;
  if (name == "flatten") return engine::Layout::Flatten;
  TORCH_CHECK_VALUE(name == "stack", "layout must be 'flatten' or 'stack', but got '", *name, "'");
  return engine::Layout::Stack;
}

std::shared_ptr<const Potential> potential_of(const RuleSettings& s, const GroupSettings& group) {
  using namespace potentials;
  const bool fused = group.fused.value_or(true);
  NewtonSchulzOptions newton_schulz{s.ns_steps, s.ns_coefficients, s.eps, s.ns_dtype, fused};
  if (s.rule == "adamw" || s.rule == "adam") return nullptr;
  if (s.rule == "normalizedsgd") return std::make_shared<Frobenius>(s.eps);
  if (s.rule == "lion") return std::make_shared<L1>();
  if (s.rule == "muon") return std::make_shared<Nuclear>(newton_schulz);
  if (s.rule == "snsu") return std::make_shared<SplitNuclear>(s.blocks, newton_schulz);
  if (s.rule == "attention") {
    // OAM's eps is Adam's, and far too large a floor for a gradient's norm.
    newton_schulz.eps = NewtonSchulzOptions().eps;
    return std::make_shared<Nuclear>(newton_schulz);
  }
  if (s.rule == "robn") {
    // The paper keeps momentum as a sum, so its look-ahead is ours divided by 1 - momentum.
    return std::make_shared<RowNorm>(basis_from_name(s.basis), group.seed, s.eps * (1 - s.momentum),
                                     fused);
  }
  TORCH_CHECK_VALUE(s.rule == "lionk", "rule must name one of rankone's rules, but got '", s.rule,
                    "'");
  TORCH_CHECK_VALUE(s.potential != nullptr, "rule 'lionk' needs a potential, but got none");
  return s.potential;
}

std::array<double, 2> betas_of(const RuleSettings& s) {
  if (s.rule == "lion" || s.rule == "lionk" || s.rule == "adamw" || s.rule == "adam") {
    return {checked_fraction("betas[0]", s.betas[0]), checked_fraction("betas[1]", s.betas[1])};
  }
  if (s.rule == "attention") {
    return {checked_fraction("attention_momentum", s.attention_momentum), s.attention_momentum};
  }
  const double momentum = checked_fraction("momentum", s.momentum);
  return {s.nesterov ? momentum * momentum : momentum, momentum};
}

engine::Rule make_rule(const RuleSettings& s, const GroupSettings& group) {
  check_non_negative("lr_ratio", s.lr_ratio);
  check_non_negative("weight_decay", s.weight_decay);
  check_non_negative("eps", s.eps);
  const auto [beta1, beta2] = betas_of(s);
  const bool has_shape_factor = s.rule == "muon" || s.rule == "snsu" || s.rule == "lionk";
  return {.potential = potential_of(s, group),
          .lr_ratio = s.lr_ratio,
          .weight_decay = s.weight_decay,
          .beta1 = beta1,
          .beta2 = beta2,
          .shape_factor =
              has_shape_factor ? shape_factor_of(s.adjust_lr_fn) : engine::ShapeFactor::None,
          .adam_eps = s.eps,
          .bias_correction = s.rule == "adamw" || s.bias_correction};
}

}  // namespace

engine::Group make_group(const GroupSettings& settings) {
  check_non_negative("lr", settings.lr);
  TORCH_CHECK_VALUE(settings.seed >= 0, "seed must be at least 0, but got ", settings.seed);
  TORCH_CHECK_VALUE(settings.warmup_steps >= 0, "warmup_steps must be at least 0, but got ",
                    settings.warmup_steps);
  engine::Group group;
  if (const auto most = settings.max_grad_norm) {
    TORCH_CHECK_VALUE(*most > 0, "max_grad_norm must be above 0, but got ", *most);
    if (std::isfinite(*most)) group.max_grad_norm = most;
  }
  for (const RuleSettings& rule : settings.rules) group.rules.push_back(make_rule(rule, settings));
  group.split = settings.split;
  group.layout = layout_of(settings.layout);
  group.transposed = settings.transposed;
  group.lr = settings.lr;
  group.warmup_steps = settings.warmup_steps;
  group.maximize = settings.maximize;
  group.fused = settings.fused;
  group.stochastic_rounding = settings.stochastic_rounding;
  group.seed = settings.seed;
  return group;
}

}  // namespace rankone::optim
