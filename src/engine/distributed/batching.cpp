#include "engine/distributed/batching.h"

namespace rankone::engine::distributed {

std::pair<const Job*, bool> job_key(const SharedMatrix& matrix) {
  return {matrix.job, matrix.is_cut()};
}

Matrix local_of(const SharedMatrix& matrix) {
  Matrix local = matrix.local.value();
  local.scalings = matrix.is_cut() ? &matrix.scalings : nullptr;
  return local;
}

void for_each_batch(const Matrices& matrices, Matrix (*part_of)(const SharedMatrix&),
                    c10::function_ref<void(Path&, Batch)> visit) {
  for (auto next = matrices.begin(); next != matrices.end();) {
    const SharedMatrix& first = **next;
    const auto has_same_job = [&] {
      return next != matrices.end() && job_key(**next) == job_key(first);
    };
    const std::unique_ptr<Path> path = path_for(*first.job);
    while (has_same_job()) {
      std::vector<Matrix> batch{part_of(**next++)};
      const int64_t most = first.job->most_elements(kLiveCopies) / batch[0].elements();
      while (has_same_job() && std::ssize(batch) < most &&
             part_of(**next).shape() == batch[0].shape()) {
        batch.push_back(part_of(**next++));
      }
      visit(*path, batch);
    }
  }
}

}  // namespace rankone::engine::distributed
