#include "engine/distributed/batching.h"

#include "engine/paths.h"

namespace rankone::engine::distributed {
namespace {

Piece piece_of(const Matrix& matrix) {
  Piece piece = matrix.local.value();
  piece.scalings = matrix.is_cut() ? &matrix.scalings : nullptr;
  return piece;
}

}  // namespace

std::pair<const Job*, bool> job_key(const Matrix& matrix) { return {matrix.job, matrix.is_cut()}; }

Job local_job(std::span<Matrix* const> matrices) {
  Job job = *matrices.front()->job;
  for (const Matrix* matrix : matrices) job.pieces.push_back(piece_of(*matrix));
  return job;
}

std::vector<Job> local_batches(const Matrices& matrices) {
  std::vector<Job> batches;
  const Matrix* previous = nullptr;
  for (Matrix* const& matrix : matrices) {
    const Piece piece = piece_of(*matrix);
    const auto fits = [&](const Job& batch) {
      return batch.pieces.front().shape() == piece.shape() &&
             (std::ssize(batch.pieces) + 1) * piece.elements() <= batch.most_elements(kLiveCopies);
    };
    if (previous != nullptr && job_key(*previous) == job_key(*matrix) && fits(batches.back())) {
      batches.back().pieces.push_back(piece);
    } else {
      batches.push_back(local_job({&matrix, 1}));
    }
    previous = matrix;
  }
  return batches;
}

}  // namespace rankone::engine::distributed
