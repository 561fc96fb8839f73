#include "engine/distributed/buckets.h"

#include "linalg/newton_schulz.h"

namespace rankone::engine::distributed {
namespace {

/// How much of a bucket one rank owns, unless a single matrix is larger. An accelerator needs
/// large batches to be busy.
int64_t owned_bytes_cap(at::Device device) { return int64_t{device.is_cpu() ? 8 : 128} << 20; }

/// How large the buffer may be in which a rank posts its directions to their copies.
int64_t posted_bytes_cap(at::Device device) { return 4 * owned_bytes_cap(device); }

/// The narrowest dtype that holds the direction exactly.
at::ScalarType direction_dtype(const SharedMatrix& matrix) {
  const Job& job = *matrix.job;
  const NewtonSchulzOptions& options = job.traits.newton_schulz;
  const at::ScalarType wide = math_dtype(matrix.weight());
  if (job.traits.form != Traits::Form::NewtonSchulz || !matrix.whole.own_state().empty())
    return wide;
  const at::ScalarType dtype = linalg::iteration_dtype(options, job.like.param);
  return elementSize(dtype) == 2 ? dtype : wide;
}

/// The costliest matrix first, each to the least loaded of its holders. A bucket is a stretch of
/// that order, and so is about as even as the whole.
void append_buckets(Matrices matrices, std::vector<double>& loads, std::vector<Bucket>& buckets) {
  std::ranges::stable_sort(matrices, std::greater{}, [](const SharedMatrix* matrix) {
    return std::pair(flops_of(*matrix), matrix->whole.rows);
  });
  const Weight& weight = matrices.front()->weight();
  const int64_t cap = owned_bytes_cap(weight.param.device()) / bytes_of(math_dtype(weight));
  std::vector<int64_t> owned;
  for (SharedMatrix* matrix : matrices) {
    const auto load_of = [&](const Shard& shard) { return loads[shard.rank]; };
    const int owner = std::ranges::min(matrix->shards, {}, load_of).rank;
    const int64_t elements = matrix->whole.elements();
    if (owned.empty() || (owned[owner] > 0 && owned[owner] + elements > cap)) {
      buckets.push_back({{}, direction_dtype(*matrix)});
      owned.assign(loads.size(), 0);
    }
    matrix->owner = owner;
    buckets.back().matrices.push_back(matrix);
    owned[owner] += elements;
    loads[owner] += flops_of(*matrix);
  }
}

void plan_rounds(Bucket& bucket) {
  const SharedMatrix& first = *bucket.matrices.front();
  std::vector<int64_t> owned(first.ranks().size());
  int64_t copies = 1;
  for (const SharedMatrix* matrix : bucket.matrices) {
    owned[matrix->owner] += matrix->whole.elements() * bytes_of(bucket.direction_dtype);
    copies = std::max<int64_t>(copies, matrix->copies);
  }
  const int64_t fitting = posted_bytes_cap(first.job->options.device()) / std::ranges::max(owned);
  bucket.copies_a_round = static_cast<int>(std::clamp<int64_t>(fitting, 1, copies));
  bucket.rounds = static_cast<int>(kernels::ceil_div(copies, int64_t{bucket.copies_a_round}));
}

}  // namespace

std::vector<Bucket> plan_buckets(const Matrices& matrices) {
  const auto wire_key = [](const SharedMatrix& matrix) {
    return std::tuple(matrix.job->options.device(), math_dtype(matrix.weight()),
                      direction_dtype(matrix));
  };
  std::vector<Bucket> buckets;
  std::vector<double> loads(matrices.front()->ranks().size());
  for (Matrices& alike : partition(matrices, wire_key)) {
    append_buckets(std::move(alike), loads, buckets);
  }
  for (Bucket& bucket : buckets) {
    std::ranges::stable_sort(bucket.matrices, {}, &SharedMatrix::owner);
    plan_rounds(bucket);
  }
  return buckets;
}

}  // namespace rankone::engine::distributed
