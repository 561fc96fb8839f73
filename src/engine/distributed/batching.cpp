#include "engine/distributed/batching.h"

namespace rankone::engine::distributed {

std::pair<const Job*, bool> job_key(const SharedMatrix& matrix) {
  return {matrix.job, matrix.is_cut()};
}

std::vector<Part> wholes_of(const Matrices& matrices) {
  std::vector<Part> parts;
  for (const SharedMatrix* matrix : matrices) parts.push_back({matrix, matrix->whole});
  return parts;
}

std::vector<Part> locals_of(const Matrices& matrices) {
  std::vector<Part> parts;
  for (const SharedMatrix* matrix : matrices) {
    for (Matrix local : matrix->locals) {
      local.scalings = matrix->is_cut() ? &matrix->scalings : nullptr;
      parts.push_back({matrix, local});
    }
  }
  return parts;
}

void for_each_batch(std::span<const Part> parts, c10::function_ref<void(Path&, Batch)> visit) {
  for (auto next = parts.begin(); next != parts.end();) {
    const SharedMatrix& first = *next->of;
    const auto has_same_job = [&] {
      return next != parts.end() && job_key(*next->of) == job_key(first);
    };
    const std::unique_ptr<Path> path = path_for(*first.job);
    while (has_same_job()) {
      std::vector<Matrix> batch{next++->matrix};
      const int64_t most = first.job->most_elements(kLiveCopies) / batch[0].elements();
      while (has_same_job() && std::ssize(batch) < most &&
             next->matrix.shape() == batch[0].shape()) {
        batch.push_back(next++->matrix);
      }
      visit(*path, batch);
    }
  }
}

}  // namespace rankone::engine::distributed
