#include "engine/directions.h"

#include <ATen/ops/stack.h>

#include "engine/path.h"

namespace rankone::engine {

at::Tensor directions_of(const Job& job, Batch batch, const at::Tensor& look_aheads) {
  if (job.answers != nullptr) {
    std::vector<at::Tensor> known;
    for (const Matrix& matrix : batch)
      known.push_back(job.answers->at({matrix.index(), matrix.block}));
    return at::stack(known);
  }
  const Potential& potential = *job.rule.potential;
  const at::Tensor shown = job.group.transposed ? look_aheads.mT() : look_aheads;
  const at::Tensor result = potential.directions(shown, draws_of(batch));
  TORCH_CHECK_VALUE(result.sizes() == shown.sizes(), potential.name(),
                    " must return directions of shape ", shown.sizes(), ", but returned ",
                    result.sizes());
  return (job.group.transposed ? result.mT() : result).to(job.options);
}

void ask_ahead(Job& job, Answers& answers) {
  const std::unique_ptr<Path> current = path_for(job);
  for (const Batch batch : batches_of(job.matrices, job.most_elements(kLiveCopies))) {
    const at::Tensor ahead = read_array(job, batch, &Arrays::momentum)
                                 .mul_(job.rule.beta1)
                                 .add_(read_gradients(job, batch), 1 - job.rule.beta1);
    // Cloned, since a potential may hand out one buffer again and again.
    const at::Tensor directions = directions_of(job, batch, ahead).clone();
    for (int64_t i = 0; i < std::ssize(batch); ++i) {
      answers[{batch[i].index(), batch[i].block}] = directions[i];
    }
  }
}

}  // namespace rankone::engine
