#pragma once

#include <ATen/core/Tensor.h>
#include <rankone/orthogonalize.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace rankone {

/// Picks the basis of a random potential. Static potentials ignore it.
struct Draw {
  int64_t step = 0;   ///< An optimizer counts its steps from 1.
  int64_t index = 0;  ///< The parameter's position in the optimizer.
  int64_t block = 0;  ///< Which of the parameter's matrices: its experts, then their parts.
};

/// One Draw for each matrix of a batch. The steps stay on the device, so that nothing waits for it.
struct Draws {
  at::Tensor step;  ///< int64, shaped (batch).
  std::vector<int64_t> index;
  std::vector<int64_t> block;

  /// A batch of one matrix, with its step on `device`.
  static Draws single(Draw draw, at::Device device);
};

/// m = left diag(coefficients) right^T. The columns of `left` and `right` are unit vectors, their
/// outer products are orthonormal, and the coefficients' magnitudes add up to K(m).
struct Decomposition {
  at::Tensor coefficients;  ///< (terms)
  at::Tensor left;          ///< (rows, terms)
  at::Tensor right;         ///< (columns, terms)
};

/// The shapes of what a potential keeps for one matrix between steps, by name.
using StateShapes = std::map<std::string, std::vector<int64_t>>;
/// Those tensors for a batch: each has a leading dimension of one entry a matrix.
using PotentialState = std::map<std::string, at::Tensor>;

/// What a step may assume of a potential's directions, so that it can compute them in fewer passes
/// over memory. The defaults assume nothing, and suit a potential of your own.
struct Traits {
  /// A step computes each of these forms but the first with its own passes.
  enum class Form : uint8_t {
    General,       ///< Whatever `directions` returns.
    Sign,          ///< Each entry's sign.
    Scaled,        ///< m * length / max(its Frobenius norm, eps)
    NewtonSchulz,  ///< orthogonalize(m, newton_schulz), times `rescaling` if there is state.
    HadamardRows,  ///< Rows divided by (their norm + eps), in the Hadamard basis of `seed`.
  };

  Form form = Form::General;
  bool never_throws = false;  ///< Otherwise a General one is asked before any weight has changed.
  int64_t blocks = 1;         ///< NewtonSchulz may hold for each of several blocks of rows.
  double eps = 0;
  int64_t seed = 0;
  NewtonSchulzOptions newton_schulz;
  bool draws_dense_basis = false;  ///< For estimating its cost.

  /// The Frobenius norm of a Scaled direction.
  static double length(int64_t rows, int64_t columns) {
    return std::sqrt(static_cast<double>(std::min(rows, columns)));
  }
};

/// A norm K on matrices. An optimizer steps against a subgradient of K at its look-ahead.
/// Matrices are float32 or float64, shaped (out, in), with any strides, and must not be written to.
/// A subclass needs only `name` and `subgradient`, and LionK makes an optimizer of it:
///
///     struct RowSum : rankone::Potential {  // The sum of the rows' 2-norms.
///       std::string name() const override { return "RowSum"; }
///       bool is_static() const override { return true; }
///       at::Tensor subgradient(const at::Tensor& m, rankone::Draw) const override {
///         return m / m.norm(2, 1, /*keepdim=*/true).clamp_min(1e-12);
///       }
///     };
///
/// Take any randomness from the Draw, so that a run can be resumed. The framework is that of
/// "Rank-One Potential Geometry for Normalized Optimizers", section 2.
class Potential {
 public:
  virtual ~Potential() = default;

  /// Says which norm this is. A checkpoint is loaded only under the name that it was saved with.
  virtual std::string name() const = 0;

  /// An exact subgradient of K at the matrix `m`.
  virtual at::Tensor subgradient(const at::Tensor& m, Draw draw = {}) const = 0;

  /// K(m), as a scalar tensor. By default <subgradient(m), m>, which holds for any norm.
  virtual at::Tensor value(const at::Tensor& m, Draw draw = {}) const;

  /// The largest <y, m> with K(m) <= 1. By default it throws c10::NotImplementedError.
  virtual at::Tensor dual_norm(const at::Tensor& y, Draw draw = {}) const;

  /// `m` in the potential's rank-one system. By default it throws c10::NotImplementedError.
  virtual Decomposition decompose(const at::Tensor& m, Draw draw = {}) const;

  /// True promises that no result depends on the Draw. The default `directions` then does not read
  /// the step from the device, so the host does not wait, and a CUDA graph can hold the step.
  virtual bool is_static() const { return false; }

  /// What an optimizer steps against: the subgradient, or a faster approximation of it.
  virtual at::Tensor direction(const at::Tensor& m, Draw draw = {}) const;

  /// `direction` for each matrix of a (batch, out, in) tensor. Override it to batch the work.
  virtual at::Tensor directions(const at::Tensor& batch, const Draws& draws) const;

  /// What an optimizer is to keep for each (rows, columns) matrix. It starts as zeros in the
  /// momentum's dtype, and is saved in checkpoints.
  virtual StateShapes state_shapes(int64_t /*rows*/, int64_t /*columns*/) const { return {}; }

  /// What a step calls: it returns the directions, and updates `state` in place. That is a copy,
  /// which the optimizer keeps only if the step is taken.
  virtual at::Tensor advance(const at::Tensor& batch, const Draws& draws,
                             const PotentialState& /*state*/) const {
    return directions(batch, draws);
  }

  /// What a step calls instead for the form NewtonSchulz with state: factors that broadcast
  /// against the orthogonalized batch, which may be in half precision.
  virtual at::Tensor rescaling(const at::Tensor& orthogonalized, const PotentialState& state) const;

  /// Throws if matrices of this size are refused. A step asks before it changes anything.
  virtual void check_size(int64_t /*rows*/, int64_t /*columns*/) const {}

  /// Which of the step's fast forms, if any, gives the same result as `directions`.
  virtual Traits traits() const { return {}; }
};

/// A potential that is written for batches: `direction` is a batch of one.
class BatchedPotential : public Potential {
 public:
  at::Tensor direction(const at::Tensor& m, Draw draw = {}) const final;
  at::Tensor directions(const at::Tensor& batch, const Draws& draws) const override = 0;
};

}  // namespace rankone
