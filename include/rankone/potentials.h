#pragma once

#include <rankone/basis.h>
#include <rankone/orthogonalize.h>
#include <rankone/potential.h>

#include <utility>

// The norms behind the optimizers. potential.h describes their methods. For example:
//
//     const rankone::potentials::Nuclear nuclear;
//     at::Tensor exact = nuclear.subgradient(m);  // U V^T, from an SVD
//     at::Tensor quick = nuclear.direction(m);    // what Muon steps against
namespace rankone::potentials {

/// L1 and RotatedL1 have a term for each entry. Their `decompose` refuses a matrix whose factors
/// would hold more elements than this, which is rows * columns * (rows + columns).
inline constexpr int64_t kMaxFactorElements = int64_t{1} << 26;

/// sqrt(min(rows, columns)) times the Frobenius norm: normalized SGD. The dual norm is the
/// Frobenius norm divided by that root.
class Frobenius final : public BatchedPotential {
 public:
  /// `direction` divides by max(the norm, eps).
  explicit Frobenius(double eps = 1e-15);

  std::string name() const override { return "Frobenius"; }
  bool is_static() const override { return true; }
  at::Tensor value(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor subgradient(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor dual_norm(const at::Tensor& y, Draw draw = {}) const override;
  Decomposition decompose(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor directions(const at::Tensor& batch, const Draws& draws) const override;
  Traits traits() const override {
    return {.form = Traits::Form::Scaled, .never_throws = true, .eps = eps_};
  }

  double eps() const { return eps_; }
  /// The Frobenius norm of a direction.
  static double length(int64_t rows, int64_t columns) { return Traits::length(rows, columns); }

 private:
  double eps_;
};

/// The sum of the entries' magnitudes: Lion. The dual norm is the largest magnitude.
class L1 final : public BatchedPotential {
 public:
  std::string name() const override { return "L1"; }
  bool is_static() const override { return true; }
  at::Tensor value(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor subgradient(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor dual_norm(const at::Tensor& y, Draw draw = {}) const override;
  Decomposition decompose(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor directions(const at::Tensor& batch, const Draws& draws) const override;
  Traits traits() const override { return {.form = Traits::Form::Sign, .never_throws = true}; }
};

/// The sum of the singular values: Muon. The dual norm is the largest singular value.
class Nuclear : public BatchedPotential {
 public:
  /// `direction` is `orthogonalize` with these options. The other methods take an exact SVD.
  explicit Nuclear(NewtonSchulzOptions newton_schulz = {});

  std::string name() const override { return "Nuclear"; }
  bool is_static() const override { return true; }
  at::Tensor value(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor subgradient(const at::Tensor& m, Draw draw = {}) const final;
  at::Tensor dual_norm(const at::Tensor& y, Draw draw = {}) const override;
  Decomposition decompose(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor directions(const at::Tensor& batch, const Draws& draws) const final;
  Traits traits() const final {
    return {
        .form = Traits::Form::NewtonSchulz, .never_throws = true, .newton_schulz = newton_schulz_};
  }

  const NewtonSchulzOptions& newton_schulz() const { return newton_schulz_; }

 private:
  NewtonSchulzOptions newton_schulz_;
};

/// Nuclear, whose steps are evened out between rows: NorMuon (Li et al. 2025). It keeps a running
/// mean square of each row of the orthogonalized matrix, or of each column if there are more.
class NormalizedNuclear final : public Nuclear {
 public:
  /// A step keeps the share `beta2` of each running mean square.
  explicit NormalizedNuclear(double beta2 = 0.95, NewtonSchulzOptions newton_schulz = {});

  std::string name() const override { return "NormalizedNuclear"; }
  StateShapes state_shapes(int64_t rows, int64_t columns) const override;
  at::Tensor rescaling(const at::Tensor& orthogonalized,
                       const PotentialState& state) const override;
  at::Tensor advance(const at::Tensor& batch, const Draws& draws,
                     const PotentialState& state) const override;

  double beta2() const { return beta2_; }

 private:
  double beta2_;
};

/// The sum of the nuclear norms of equal row blocks: SNSU. The dual norm is the largest singular
/// value of any block.
class SplitNuclear final : public BatchedPotential {
 public:
  /// `direction` is `orthogonalize` of each block, with these options.
  explicit SplitNuclear(int64_t blocks = 2, NewtonSchulzOptions newton_schulz = {});

  std::string name() const override;
  bool is_static() const override { return true; }
  at::Tensor value(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor subgradient(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor dual_norm(const at::Tensor& y, Draw draw = {}) const override;
  Decomposition decompose(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor directions(const at::Tensor& batch, const Draws& draws) const override;
  Traits traits() const override;

  int64_t blocks() const { return blocks_; }
  /// Rows that do not divide stay in one block.
  int64_t blocks_for(int64_t rows) const { return rows % blocks_ == 0 ? blocks_ : 1; }
  const Nuclear& block_potential() const { return nuclear_; }

 private:
  int64_t blocks_;
  Nuclear nuclear_;
};

/// The sum of the row norms of A^T m, for a random basis A of the longer side: ROBN. The dual norm
/// is the largest of those row norms. With Basis::Gaussian, it and `decompose` are only rough.
class RowNorm final : public BatchedPotential {
 public:
  /// `seed` and each call's Draw pick A from the family `basis`. `direction` divides each row by
  /// (its norm + eps). `fused = false` keeps to plain ATen.
  explicit RowNorm(Basis basis = Basis::Hadamard, int64_t seed = 0, double eps = 0,
                   bool fused = true);

  std::string name() const override;
  at::Tensor value(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor subgradient(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor dual_norm(const at::Tensor& y, Draw draw = {}) const override;
  Decomposition decompose(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor directions(const at::Tensor& batch, const Draws& draws) const override;
  Traits traits() const override;
  void check_size(int64_t rows, int64_t columns) const override;

  /// A for a matrix like `m`. It turns the rows, or the columns if there are more of those.
  at::Tensor draw_basis(const at::Tensor& m, Draw draw = {}) const;

  Basis basis() const { return basis_; }
  int64_t seed() const { return seed_; }
  double eps() const { return eps_; }

 private:
  Basis basis_;
  int64_t seed_;
  double eps_;
  bool fused_;
};

/// The sum of the magnitudes of U^T m V, for random bases U and V: Lion, turned anew at each step.
/// The dual norm is the largest of those magnitudes.
class RotatedL1 final : public BatchedPotential {
 public:
  /// `seed` and each call's Draw pick U and V from the family `basis`.
  explicit RotatedL1(Basis basis = Basis::Hadamard, int64_t seed = 0);

  std::string name() const override;
  at::Tensor value(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor subgradient(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor dual_norm(const at::Tensor& y, Draw draw = {}) const override;
  Decomposition decompose(const at::Tensor& m, Draw draw = {}) const override;
  at::Tensor directions(const at::Tensor& batch, const Draws& draws) const override;
  Traits traits() const override { return {.never_throws = true}; }
  void check_size(int64_t rows, int64_t columns) const override;

  /// U and V for a matrix like `m`.
  std::pair<at::Tensor, at::Tensor> draw_basis(const at::Tensor& m, Draw draw = {}) const;

  Basis basis() const { return basis_; }
  int64_t seed() const { return seed_; }

 private:
  Basis basis_;
  int64_t seed_;
};

}  // namespace rankone::potentials
