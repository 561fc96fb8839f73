#pragma once

#include <ATen/core/Tensor.h>
#include <rankone/potential.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace rankone::kernels {
class Backend;
}

namespace rankone::engine {

namespace distributed {
struct Sharding;
}

/// How a weight of three or more dimensions is read as matrices.
enum class Layout : uint8_t {
  Unset,    ///< Flatten, except that three dimensions are ambiguous and refused.
  Flatten,  ///< One (first dimension, rest) matrix.
  Stack,    ///< A matrix in the last two dimensions for each index of the others.
};

enum class ShapeFactor : uint8_t { None, Original, MatchRmsAdamW, SpectralUnclamped };

/// How one weight, or one part of a fused weight, moves.
struct Rule {
  /// Null stands for Adam, which has no potential.
  std::shared_ptr<const Potential> potential;
  double lr_ratio = 1;
  double weight_decay = 0;
  double beta1 = 0;
  double beta2 = 0;
  ShapeFactor shape_factor = ShapeFactor::None;
  double adam_eps = 0;
  bool bias_correction = true;

  bool is_adam() const { return potential == nullptr; }
};

using State = std::map<std::string, at::Tensor, std::less<>>;

/// A weight and its state. A slot with no gradient is left alone. The step allocates state that is
/// undefined, for the caller to keep.
struct Weight {
  std::string name;
  int64_t index = 0;  ///< The position in the optimizer, which keys the random streams.
  at::Tensor param;
  at::Tensor grad;
  State state;               ///< Empty, or all that declare_state names.
  at::Tensor step;           ///< An int64 scalar on the weight's device.
  at::Tensor momentum;       ///< Shaped like the weight, in state_dtype(weight).
  at::Tensor second_moment;  ///< The same, where any of the group's rules is Adam.
  /// If set, other ranks take part, and the tensors above are this rank's shards or copies.
  std::shared_ptr<const distributed::Sharding> sharding;
};

struct Group {
  std::vector<Weight> weights;
  std::vector<Rule> rules;     ///< One, or one for each part of `split`.
  std::vector<int64_t> split;  ///< The output sizes of a fused weight's parts.
  Layout layout = Layout::Unset;
  bool transposed = false;  ///< Stored as (in, out).

  double lr = 0;
  at::Tensor device_lr;  ///< If defined, a scalar on the weights' device that replaces `lr`.
  int64_t warmup_steps = 0;
  std::optional<double> max_grad_norm;
  bool maximize = false;

  std::optional<bool> fused;  ///< Empty: our kernels on a CPU, and ATen elsewhere.
  bool stochastic_rounding = true;
  int64_t seed = 0;

  std::string momentum_name = "momentum_buffer";
  std::vector<int64_t> split_of;
  bool cautious_decay = false;
  std::optional<at::ScalarType> state_dtype;
  std::string description;  ///< The settings that ranks must agree on, each ended by a newline.

  /// Replaces the device's own kernels. This is how the CUDA kernels are tested on a CPU.
  const kernels::Backend* backend = nullptr;
};

/// What torch's GradScaler hands over: float32 scalars, each optional.
struct LossScale {
  at::Tensor scale;
  at::Tensor found_inf;
};

/// float64 for float64 weights, otherwise float32.
at::ScalarType state_dtype(const at::Tensor& weight);

/// Throws, naming the parameter, if a weight's shape does not suit the group, or if state that is
/// defined does not suit its weight. Gradients are not looked at.
void check_group(const Group& group);

/// Points the step, momentum and second moment of each weight at its state.
void bind_state(Group& group);

/// One optimizer step. Every group is checked before anything changes. With shardings, it is a
/// collective.
void step(std::span<Group> groups, const LossScale& loss_scale = {});

}  // namespace rankone::engine
