#include "engine/directions.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "engine/packed.h"
#include "engine/path.h"

namespace rankone::engine {
namespace {

at::Tensor as_shown(const Job& job, const at::Tensor& batch) {
  return job.group.transposed ? batch.mT() : batch;
}

std::vector<at::Tensor> own_views_of(Batch batch, const std::string& name) {
  std::vector<at::Tensor> views;
  for (const Matrix& matrix : batch) views.push_back(matrix.own_state().at(name));
  return views;
}

PotentialState copy_of_state(Batch batch) {
  PotentialState state = batch.front().own_state();
  for (auto& [name, values] : state) values = at::stack(own_views_of(batch, name));
  return state;
}

void keep_state(const Job& job, Batch batch, const PotentialState& state) {
  for (const auto& [name, values] : state) {
    const std::vector<at::Tensor> kept = own_views_of(batch, name);
    const at::Tensor chosen =
        job.skips.defined() ? at::where(job.skips, at::stack(kept), values) : values;
    at::_foreach_copy_(kept, chosen.unbind());
  }
}

Answer ask(const Job& job, Batch batch, const at::Tensor& look_aheads) {
  const Potential& potential = *job.rule.potential;
  const at::Tensor shown = as_shown(job, look_aheads);
  const PotentialState state = copy_of_state(batch);
  const at::Tensor result = potential.advance(shown, draws_of(batch), state);
  TORCH_CHECK_VALUE(result.sizes() == shown.sizes(), potential.name(),
                    " must return directions of shape ", shown.sizes(), ", but returned ",
                    result.sizes());
  return {as_shown(job, result).to(job.options), state};
}

}  // namespace

at::Tensor directions_of(const Job& job, Batch batch, const at::Tensor& look_aheads) {
  if (job.answers == nullptr) {
    const Answer answer = ask(job, batch, look_aheads);
    keep_state(job, batch, answer.state);
    return answer.directions;
  }
  std::vector<at::Tensor> known;
  for (const Matrix& matrix : batch) {
    const Answer& answer = job.answers->at({matrix.index(), matrix.block});
    keep_state(job, {&matrix, 1}, answer.state);
    known.push_back(answer.directions);
  }
  return at::stack(known);
}

at::Tensor rescaled(const Job& job, Batch batch, const at::Tensor& orthogonalized) {
  const PotentialState state = copy_of_state(batch);
  if (state.empty()) return orthogonalized;
  const at::Tensor factors =
      as_shown(job, job.rule.potential->rescaling(as_shown(job, orthogonalized), state));
  keep_state(job, batch, state);
  return orthogonalized.to(job.options).mul_(factors);
}

void ask_ahead(Job& job, Answers& answers) {
  const std::unique_ptr<Path> current = path_for(job);
  for (const Batch batch : batches_of(job.matrices, job.most_elements(kLiveCopies))) {
    const Answer all = ask(job, batch, read_look_aheads(job, batch));
    // Cloned, since a potential may hand out one buffer again and again.
    const at::Tensor directions = all.directions.clone();
    for (int64_t i = 0; i < std::ssize(batch); ++i) {
      Answer& answer = answers[{batch[i].index(), batch[i].block}];
      answer.directions = directions[i];
      for (const auto& [name, values] : all.state) answer.state[name] = values.narrow(0, i, 1);
    }
  }
}

}  // namespace rankone::engine
