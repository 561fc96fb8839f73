#pragma once

#include <rankone/optimizer.h>

// Each optimizer and its options. For a matrix X with gradient G and momentum M, all take one step:
//
//     N = beta1 M + (1 - beta1) G             the look-ahead
//     M = beta2 M + (1 - beta2) G
//     X = (1 - lr weight_decay) X - lr s D    s depends on the matrix's shape
//
// They differ in the direction D that they make of N. Except under Lion and OAM, whatever is not a
// hidden matrix gets AdamW. common_options.h describes the options that they share. Defaults are
// the same as in Python, and a getter returns them, as in `MuonOptions().momentum()`.
namespace rankone {

struct NormalizedSGDOptions : CommonOptions<NormalizedSGDOptions> {
  static constexpr const char* kName = "NormalizedSGD";
  using CommonOptions::CommonOptions;
  RANKONE_MATRIX_OPTIONS
  RANKONE_MOMENTUM_OPTIONS
};

/// Momentum SGD whose step has a fixed length for each matrix, the length of Muon's:
/// D = sqrt(min(rows, columns)) N / max(|N|, eps), with the Frobenius norm.
///
///     rankone::NormalizedSGD optimizer(*model, rankone::NormalizedSGDOptions(2e-3));
///
/// From "Rank-One Potential Geometry for Normalized Optimizers".
struct NormalizedSGD : WithAdamW<NormalizedSGD, NormalizedSGDOptions> {
  using WithAdamW::WithAdamW;
};

struct LionOptions : CommonOptions<LionOptions> {
  static constexpr const char* kName = "Lion";
  using CommonOptions::CommonOptions;
};

/// Moves every entry of every parameter by the same amount: D = sign(N).
///
///     rankone::Lion optimizer(*model, rankone::LionOptions(1e-4).weight_decay(0.5));
///
/// From Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.
struct Lion : OptimizerWith<LionOptions> {
  using OptimizerWith::OptimizerWith;
};

struct MuonOptions : CommonOptions<MuonOptions> {
  static constexpr const char* kName = "Muon";
  using CommonOptions::CommonOptions;
  RANKONE_MATRIX_OPTIONS
  RANKONE_MOMENTUM_OPTIONS
  RANKONE_NEWTON_SCHULZ_OPTIONS
  /// "newton_schulz", "rational" or "auto": see Polar, in orthogonalize.h.
  RANKONE_OPTION(std::string, polar)
  /// The shape factor s of an (r, c) matrix. Empty or "original" is sqrt(max(1, r / c)),
  /// "match_rms_adamw" is 0.2 sqrt(max(r, c)), "spectral_unclamped" is sqrt(r / c), "none" is 1.
  RANKONE_OPTION(std::optional<std::string>, adjust_lr_fn)
};

/// Steps about equally far along each of a matrix's singular directions: D = orthogonalize(N).
/// Here `lr` is the matrices' rate. To keep settings that were tuned for AdamW, use MuonAdamW.
///
///     rankone::Muon optimizer(*model, rankone::MuonOptions(0.02));
///
/// From Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
struct Muon : WithAdamW<Muon, MuonOptions> {
  using WithAdamW::WithAdamW;
};

struct NorMuonOptions : CommonOptions<NorMuonOptions> {
  static constexpr const char* kName = "NorMuon";
  using CommonOptions::CommonOptions;
  RANKONE_MATRIX_OPTIONS
  RANKONE_MOMENTUM_OPTIONS
  RANKONE_NEWTON_SCHULZ_OPTIONS
  /// As in MuonOptions.
  RANKONE_OPTION(std::string, polar)
  /// As in MuonOptions.
  RANKONE_OPTION(std::optional<std::string>, adjust_lr_fn)
  /// The share of each row's running mean square that a step keeps.
  RANKONE_OPTION(double, beta2)
};

/// Muon, with its step evened out between a matrix's rows by their running mean squares. The step
/// keeps the length of Muon's, so Muon's rates carry over.
///
///     rankone::NorMuon optimizer(*model, rankone::NorMuonOptions(0.02).beta2(0.95));
///
/// From Li et al., "NorMuon: Making Muon more efficient and scalable", 2025.
struct NorMuon : WithAdamW<NorMuon, NorMuonOptions> {
  using WithAdamW::WithAdamW;
};

struct SNSUOptions : CommonOptions<SNSUOptions> {
  static constexpr const char* kName = "SNSU";
  using CommonOptions::CommonOptions;
  RANKONE_MATRIX_OPTIONS
  RANKONE_MOMENTUM_OPTIONS
  RANKONE_NEWTON_SCHULZ_OPTIONS
  /// As in MuonOptions.
  RANKONE_OPTION(std::string, polar)
  /// As in MuonOptions.
  RANKONE_OPTION(std::optional<std::string>, adjust_lr_fn)
  /// How many equal blocks the rows are cut into. Rows that do not divide stay in one.
  RANKONE_OPTION(int64_t, blocks)
};

/// Muon on each of a few equal blocks of a matrix's rows, with the whole matrix's shape factor.
///
///     rankone::SNSU optimizer(*model, rankone::SNSUOptions(0.02).blocks(2));
///
/// From "Rank-One Potential Geometry for Normalized Optimizers", appendix G.
struct SNSU : WithAdamW<SNSU, SNSUOptions> {
  using WithAdamW::WithAdamW;
};

struct ROBNOptions : CommonOptions<ROBNOptions> {
  static constexpr const char* kName = "ROBN";
  using CommonOptions::CommonOptions;
  RANKONE_MATRIX_OPTIONS
  RANKONE_MOMENTUM_OPTIONS
  /// "hadamard" (fast, and our own addition), "gaussian" (the paper's) or "haar": see basis.h.
  RANKONE_OPTION(std::string, basis)
};

/// Normalizes the look-ahead's rows in a random orthogonal basis, drawn anew at each step. The
/// basis depends only on `seed`, the matrix's place in the optimizer and its step count.
///
///     rankone::ROBN optimizer(*model, rankone::ROBNOptions(2e-3).seed(1));
///
/// From "Rank-One Potential Geometry for Normalized Optimizers", algorithm 1.
struct ROBN : WithAdamW<ROBN, ROBNOptions> {
  using WithAdamW::WithAdamW;
};

struct OAMOptions : CommonOptions<OAMOptions> {
  static constexpr const char* kName = "OAM";
  using CommonOptions::CommonOptions;
  RANKONE_MATRIX_OPTIONS
  RANKONE_NEWTON_SCHULZ_OPTIONS
  /// The rate of queries and keys when the schedule is at `lr`.
  RANKONE_OPTION(double, attention_lr)
  /// Above 0, queries and keys orthogonalize a running mean with this decay, and not the gradient.
  RANKONE_OPTION(double, attention_momentum)
  /// Whether Adam corrects its moments for starting at zero. The paper's equations do not.
  RANKONE_OPTION(bool, bias_correction)
  /// Both rates rise linearly over this many steps. 0 is no warm-up.
  RANKONE_OPTION(int64_t, warmup_steps)
  /// Each gradient is first scaled to at most this norm. Empty is no clipping.
  RANKONE_OPTION(std::optional<double>, max_grad_norm)
};

/// Orthogonalized gradients for attention's query and key weights, and Adam for all else. `lr`,
/// `betas`, `eps` and `weight_decay` are Adam's. It needs a module or names to find those weights.
///
///     rankone::OAM optimizer(*model, rankone::OAMOptions().warmup_steps(100));
///
/// From "Ortho-Adaptive Momentum: A Novel Optimizer for Transformer Training", section 4.
struct OAM : OptimizerWith<OAMOptions> {
  using OptimizerWith::OptimizerWith;
};

struct LionKOptions : CommonOptions<LionKOptions> {
  static constexpr const char* kName = "LionK";
  using CommonOptions::CommonOptions;
  RANKONE_MATRIX_OPTIONS
  /// As in MuonOptions, except that the default is "none".
  RANKONE_OPTION(std::optional<std::string>, adjust_lr_fn)

  /// The norm that gives the direction. It is required. A checkpoint holds only its name.
  Self& potential(std::shared_ptr<const Potential> value) {
    values_.potential = std::move(value);
    return *this;
  }
  const std::shared_ptr<const Potential>& potential() const { return values_.potential; }
};

/// Makes an optimizer of any Potential: D = potential.direction(N).
///
///     const auto potential = std::make_shared<rankone::potentials::RotatedL1>();
///     rankone::LionK optimizer(*model, rankone::LionKOptions(1e-4).potential(potential));
///
/// From Chen et al., "Lion Secretly Solves Constrained Optimization", 2023.
struct LionK : WithAdamW<LionK, LionKOptions> {
  using WithAdamW::WithAdamW;
};

}  // namespace rankone

#undef RANKONE_NEWTON_SCHULZ_OPTIONS
#undef RANKONE_MATRIX_OPTIONS
#undef RANKONE_MOMENTUM_OPTIONS
#undef RANKONE_OPTION
