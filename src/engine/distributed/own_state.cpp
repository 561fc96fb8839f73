#include "engine/distributed/own_state.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

namespace rankone::engine::distributed {
namespace {

void gather_from_sources(const Matrices& matrices) {
  Collectives& ranks = matrices.front()->ranks();
  const at::TensorOptions options = matrices.front()->job->options;
  const c10::DeviceGuard guard(options.device());
  std::vector<std::vector<at::Tensor>> tensors(ranks.size());  // By the rank that advanced them.
  std::vector<std::vector<int64_t>> lengths(ranks.size());
  std::vector<int64_t> totals(ranks.size());
  for (const SharedMatrix* matrix : matrices) {
    const int source = matrix->needs_owner ? matrix->owner : matrix->shards.front().rank;
    for (const auto& [name, values] : matrix->whole.own_state()) {
      tensors[source].push_back(values.view(-1));
      lengths[source].push_back(values.numel());
      totals[source] += values.numel();
    }
  }
  const auto pieces = [&](const at::Tensor& row, int rank) {
    return row.narrow(0, 0, totals[rank]).split_with_sizes(lengths[rank]);
  };
  const int self = ranks.rank();
  const at::Tensor mine = at::zeros({std::ranges::max(totals)}, options);
  if (totals[self] > 0) at::_foreach_copy_(pieces(mine, self), tensors[self]);
  const at::Tensor all = ranks.all_gather(mine);
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (rank != self && totals[rank] > 0)
      at::_foreach_copy_(tensors[rank], pieces(all[rank], rank));
  }
}

}  // namespace

void share_own_state(const Matrices& matrices) {
  const auto has_state = [](const SharedMatrix& matrix) {
    return !matrix.whole.own_state().empty();
  };
  const auto collective_key = [](const SharedMatrix& matrix) {
    return std::tuple(&matrix.ranks(), matrix.job->options.device(), matrix.job->dtype());
  };
  for (const Matrices& alike : partition(select(matrices, has_state), collective_key))
    gather_from_sources(alike);
}

}  // namespace rankone::engine::distributed
