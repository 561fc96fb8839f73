#pragma once

#include <ATen/core/Tensor.h>
#include <rankone/common_options.h>
#include <rankone/parameters.h>
#include <rankone/step_counts.h>
#include <torch/arg.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <iosfwd>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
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
struct Route;
}

/// What `Optimizer::state()` holds for a weight that has been stepped.
struct ParameterState : torch::optim::OptimizerCloneableParamState<ParameterState> {
  /// An int64 scalar on the weight's device.
  TORCH_ARG(at::Tensor, step);
  /// Shaped like the weight, and at least float32.
  TORCH_ARG(at::Tensor, momentum_buffer);
  /// Defined only under Adam and AdamW.
  TORCH_ARG(at::Tensor, exp_avg_sq);
  using Named = std::map<std::string, at::Tensor, std::less<>>;
  /// Whatever else the rule declares.
  TORCH_ARG(Named, others);

 public:
  /// Lion's and Adam's name for the momentum.
  const at::Tensor& exp_avg() const { return momentum_buffer(); }
};

struct RoutingEntry {
  std::string name;
  std::vector<int64_t> shape;
  std::string rule;  ///< A fused weight's rules are joined by '/'.
  std::string reason;
};

/// One entry for each parameter, in the optimizer's order.
using Routing = std::vector<RoutingEntry>;

/// Prints a table.
std::ostream& operator<<(std::ostream& out, const Routing& routing);

/// Routes parameters into groups, owns their state, and has the engine step them.
class Optimizer : public torch::optim::Optimizer {
 public:
  /// Updates every parameter that has a gradient. If any is refused, nothing changes.
  at::Tensor step(LossClosure closure = nullptr) override;

  /// Routes a group, and appends one group for each rule and layout in it. This hides libtorch's
  /// method, which is not virtual and drops the options of any optimizer that it does not know.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  void add_param_group(const torch::optim::OptimizerParamGroup& group);
  void add_param_group(const Parameters& params, const Options& options);

  /// Each parameter's name, shape and rule, and why it got that rule.
  Routing routing() const;

  /// For ranks that hold the same weights and gradients: from now on, one of them computes each
  /// matrix's direction for all. This call, add_param_group and step are then collectives. All
  /// ranks throw unless they have the same parameters and options.
  void process_group(const c10::intrusive_ptr<c10d::ProcessGroup>& group);
  /// The same for a bare backend, such as a ProcessGroupNCCL.
  void process_group(const c10::intrusive_ptr<c10d::Backend>& group);

  /// What this rank sent and computed in the last step that it shared with other ranks.
  StepCounts step_counts() const;

  void save(torch::serialize::OutputArchive& archive) const override;
  /// Takes a checkpoint's options and copies its state. On an error, nothing changes.
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  Optimizer(const std::vector<Group>& groups, const Options& defaults);

  static std::vector<Group> as_groups(const std::vector<torch::optim::OptimizerParamGroup>& groups);

 private:
  detail::OptionValues& values_of(torch::optim::OptimizerOptions& options) const;
  const detail::OptionValues& values_of(const torch::optim::OptimizerOptions& options) const;
  std::string name_of(const at::Tensor& weight, int64_t index) const;

  /// Routes groups. The first takes the place of the group at `replaced`, if that is given.
  void append(const std::vector<Group>& groups, std::optional<size_t> replaced = {});
  /// Routes the groups that were added, or given new options, through libtorch's own methods.
  void route_pending() const;
  void reroute(size_t position);
  void join(std::shared_ptr<engine::distributed::Collectives> ranks);
  /// A collective: all ranks throw unless they have the same groups.
  void check_agreement(engine::distributed::Collectives& ranks) const;
  std::vector<engine::Group> engine_groups() const;
  void keep_state(const std::vector<engine::Group>& groups);

  std::unordered_map<const void*, std::shared_ptr<const frontend::Route>> routes_;
  std::shared_ptr<const engine::distributed::Sharding> sharding_;
};

/// The constructors of every optimizer.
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

}  // namespace rankone
