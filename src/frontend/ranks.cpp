#include <rankone/optimizers.h>

#include <sstream>

#include "engine/distributed/agreement.h"
#include "engine/distributed/connections.h"
#include "engine/sharding.h"
#include "frontend/routes.h"
#include "presets/engine_groups.h"
#include "presets/routes.h"

namespace rankone {

using engine::distributed::Collectives;
using engine::distributed::Sharding;

void Optimizer::process_group(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  join(engine::distributed::collectives_of(group));
}

void Optimizer::process_group(const c10::intrusive_ptr<c10d::Backend>& group) {
  join(engine::distributed::collectives_of(group));
}

StepCounts Optimizer::step_counts() const {
  return sharding_ ? sharding_->ranks->counts : StepCounts();
}

void Optimizer::join(std::shared_ptr<Collectives> ranks) {
  follow_edits();
  check_agreement(*ranks);
  sharding_ = std::make_shared<const Sharding>(Sharding{std::move(ranks)});
  engine::distributed::open_connections(engine_groups().groups);
}

void Optimizer::check_agreement(Collectives& ranks, const std::exception_ptr& refusal) const {
  std::vector<std::string> facts;
  at::Device device = at::kCPU;
  int64_t index = 0;
  for (size_t position = 0; position < param_groups_.size(); ++position) {
    for (const at::Tensor& weight : param_groups_[position].params()) {
      facts.push_back(c10::str(name_of(weight, index), " at position ", index, ", ",
                               weight.toString(), " of shape ", weight.sizes(),
                               weight.requires_grad() ? "" : ", frozen", ", with ",
                               presets::describe(routes_->find(weight)->route.treatment)));
      if (!weight.is_cpu()) device = weight.device();
      ++index;
    }
    std::istringstream settings(
        presets::describe(values_of(param_groups_[position].options()), position));
    for (std::string line; std::getline(settings, line);) facts.push_back(line);
  }
  engine::distributed::check_agreement(ranks, device, facts, refusal);
}

}  // namespace rankone
