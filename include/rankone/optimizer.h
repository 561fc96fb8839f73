#pragma once

#include <ATen/core/Tensor.h>
#include <rankone/common_options.h>
#include <rankone/parameters.h>
#include <rankone/step_counts.h>
#include <torch/arg.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <exception>
#include <iosfwd>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace c10d {
class Backend;
class ProcessGroup;
}  // namespace c10d

namespace rankone {

namespace engine {
struct Group;
namespace distributed {
class Collectives;
struct Sharding;
}  // namespace distributed
}  // namespace engine

namespace frontend {
struct Routes;
}  // namespace frontend

namespace presets {
struct Additions;
struct EngineGroups;
struct GivenGroup;
}  // namespace presets

/// What `Optimizer::state()` holds for a weight that has been stepped.
struct ParameterState : torch::optim::OptimizerCloneableParamState<ParameterState> {
  /// How many steps the weight has taken: an int64 scalar on its device.
  TORCH_ARG(at::Tensor, step);
  /// Shaped like the weight, and at least float32 unless `state_dtype` is set.
  TORCH_ARG(at::Tensor, momentum_buffer);
  /// The second moment, which is defined only under Adam and AdamW.
  TORCH_ARG(at::Tensor, exp_avg_sq);
  using Named = std::map<std::string, at::Tensor, std::less<>>;
  /// Whatever else the rule keeps, such as NorMuon's "row_mean_square" or int8's scales.
  TORCH_ARG(Named, others);

 public:
  /// Lion's and Adam's name for the momentum.
  const at::Tensor& exp_avg() const { return momentum_buffer(); }
};

/// Which rule one parameter got, and why.
struct RoutingEntry {
  std::string name;
  std::vector<int64_t> shape;
  std::string rule;  ///< A fused weight's rules are joined by '/'.
  std::string reason;
  /// How it is read as matrices, in the words of a group's options.
  std::optional<std::string> layout;
  bool transposed = false;
  std::vector<int64_t> split;
};

/// One entry for each parameter, in the optimizer's order.
using Routing = std::vector<RoutingEntry>;

/// Prints a table.
std::ostream& operator<<(std::ostream& out, const Routing& routing);

/// The base of rankone's optimizers. It gives each weight a route, which says what rule the weight
/// follows, and owns its state. `param_groups()` holds the groups as they were given, so libtorch's
/// schedulers work, and so do `torch::save` and `torch::load`.
///
///     rankone::Muon optimizer(*model, rankone::MuonOptions(0.02));
///     std::cout << optimizer.routing() << '\n';
///     for (auto& group : optimizer.param_groups()) group.options().set_lr(0.01);
class Optimizer : public torch::optim::Optimizer {
 public:
  /// Updates every parameter that has a gradient, and never writes to the gradients. If any is
  /// refused, nothing changes. A `closure` is called first, and its loss is returned.
  at::Tensor step(LossClosure closure = nullptr) override;

  /// Appends a group, and routes its weights. Call it on rankone's type: it hides libtorch's
  /// method, which is not virtual and drops the options of any optimizer that it does not know.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  void add_param_group(const torch::optim::OptimizerParamGroup& group);
  /// The same for a module or named parameters, which tell routing more than bare tensors do.
  void add_param_group(const Parameters& params, const torch::optim::OptimizerOptions& options);

  /// Each parameter's name, shape and rule, and why it got that rule.
  Routing routing() const;

  /// The rates of the next step, by rule or role, such as {"muon", 0.02} and {"adamw", 0.001}.
  std::map<std::string, double> rates() const;

  /// For ranks that hold the same weights and gradients: from now on, one of them computes each
  /// matrix's direction for all. This call, add_param_group and step are then collectives. All
  /// ranks throw unless they have the same parameters and options.
  void process_group(const c10::intrusive_ptr<c10d::ProcessGroup>& group);
  /// The same for a bare backend, such as a ProcessGroupNCCL.
  void process_group(const c10::intrusive_ptr<c10d::Backend>& group);

  /// What this rank sent and computed in the last step that it shared with other ranks.
  StepCounts step_counts() const;

  /// Writes the groups' options, the routes and the state. `torch::save` calls it.
  void save(torch::serialize::OutputArchive& archive) const override;
  /// Takes a checkpoint's groups, routes and options but for `fused` and `state_dtype`, and copies
  /// its state to each weight's device. On an error, nothing changes. `torch::load` calls it.
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  Optimizer(const std::vector<Group>& groups, const Options& defaults);
  /// With `holds_adamws`, its groups hold torch::optim::AdamWOptions.
  Optimizer(const std::vector<Group>& groups, const Options& defaults, bool holds_adamws);

  static std::vector<Group> as_groups(const std::vector<torch::optim::OptimizerParamGroup>& groups);

  /// Makes `options` those of from_adamw.
  template <class AdamWOptions>
  static void take_from_adamw(Options& options, const AdamWOptions& adamw,
                              std::optional<double> matrix_lr) {
    if constexpr (requires { adamw.amsgrad(); }) {
      TORCH_CHECK_VALUE(!adamw.amsgrad(), "rankone's AdamW has no amsgrad");
    }
    options.values_.set("lr", adamw.lr());
    options.values_.set("betas", adamw.betas());
    options.values_.set("eps", adamw.eps());
    options.values_.set("weight_decay", adamw.weight_decay());
    options.values_.set("matrix_lr", matrix_lr);
  }

 private:
  void assign(torch::optim::OptimizerOptions& options, detail::OptionValues values) const;
  bool is_complete(const torch::optim::OptimizerOptions& options) const;
  /// What was set on the options that a user passed.
  detail::OptionValues as_set(const torch::optim::OptimizerOptions& options) const;
  detail::OptionValues& values_of(torch::optim::OptimizerOptions& options) const;
  const detail::OptionValues& values_of(const torch::optim::OptimizerOptions& options) const;
  std::string name_of(const at::Tensor& weight, int64_t index) const;

  std::vector<at::Tensor> all_params() const;

  presets::Additions route(std::vector<presets::GivenGroup> given) const;
  void append(const std::vector<Group>& groups);
  void append_here(const std::vector<Group>& groups);
  /// Takes in the groups, options and weights that came through libtorch's own methods.
  void follow_edits() const;
  void take_edits();
  void join(std::shared_ptr<engine::distributed::Collectives> ranks);
  /// A collective: all ranks throw unless they have the same groups, and none has a `refusal`.
  void check_agreement(engine::distributed::Collectives& ranks,
                       const std::exception_ptr& refusal = nullptr) const;
  /// With `refusal`, an error in the options goes there instead of being thrown.
  presets::EngineGroups engine_groups(std::exception_ptr* refusal = nullptr) const;
  void keep_state(const std::vector<engine::Group>& groups);

  std::shared_ptr<const frontend::Routes> routes_;
  std::shared_ptr<const engine::distributed::Sharding> sharding_;
};

/// The constructors of every optimizer. Each takes a module, tensors or groups (see parameters.h),
/// and then the options that apply wherever a group has not set its own.
template <class OptionsType>
class OptimizerWith : public Optimizer {
 public:
  explicit OptimizerWith(const Parameters& params, const OptionsType& defaults = {})
      : rankone::Optimizer({Group(params)}, defaults) {}
  explicit OptimizerWith(const std::vector<Group>& groups, const OptionsType& defaults = {})
      : rankone::Optimizer(groups, defaults) {}
  explicit OptimizerWith(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                         const OptionsType& defaults = {})
      : rankone::Optimizer(as_groups(groups), defaults) {}
};

/// An optimizer that leaves to AdamW whatever is not a hidden matrix.
template <class Derived, class OptionsType>
// NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): users call the inherited constructors.
class WithAdamW : public OptimizerWith<OptionsType> {
 public:
  using OptimizerWith<OptionsType>::OptimizerWith;

  /// Replaces a tuned AdamW, given its torch::optim::AdamWOptions. The groups keep AdamW's lr. The
  /// matrices step at `matrix_lr` when the schedule is at that lr, and decay as much in a step as
  /// before. `matrix_lr` has a default except under LionK. `options` holds the rule's own settings.
  ///
  ///     auto optimizer = rankone::SNSU::from_adamw(*model, torch::optim::AdamWOptions(2e-3));
  template <class Params = Parameters, class AdamWOptions>
  static Derived from_adamw(const Params& params, const AdamWOptions& adamw,
                            std::optional<double> matrix_lr = {}, OptionsType options = {}) {
    rankone::Optimizer::take_from_adamw(options, adamw, matrix_lr);
    return Derived(params, options);
  }
};

}  // namespace rankone
