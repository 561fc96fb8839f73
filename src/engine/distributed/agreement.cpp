#include "engine/distributed/agreement.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <string_view>

namespace rankone::engine::distributed {
namespace {

at::Tensor gather_number(Collectives& ranks, at::Device device, size_t number) {
  const auto options = at::TensorOptions(at::kLong).device(device);
  return ranks.all_gather(at::full({1}, static_cast<int64_t>(number), options)).cpu();
}

/// Every rank's text, as rows that end in at least one zero.
at::Tensor gather_text(Collectives& ranks, at::Device device, const std::string& text) {
  const auto longest = gather_number(ranks, device, text.size()).max().item<int64_t>();
  const at::Tensor padded = at::zeros({longest + 1}, at::kByte);
  std::ranges::copy(text, static_cast<char*>(padded.mutable_data_ptr()));
  return ranks.all_gather(padded.to(device)).cpu();
}

}  // namespace

std::string describe_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& ours) {
    return "an error (" + ours.msg() + ")";
  } catch (const std::exception& other) {
    return c10::str("an error (", other.what(), ")");
  }
}

void check_agreement(Collectives& ranks, at::Device device, std::vector<std::string> facts,
                     const std::exception_ptr& refusal) {
  const auto keep_counts = c10::make_scope_exit([&, last = ranks.counts] { ranks.counts = last; });
  facts.insert(facts.begin(), refusal ? describe_error(refusal) : "valid settings");
  try {
    check_agreement_in_step(ranks, device, facts);
  } catch (const c10::ValueError&) {
    if (!refusal) throw;
  }
  if (refusal) std::rethrow_exception(refusal);
}

void check_agreement_in_step(Collectives& ranks, at::Device device,
                             const std::vector<std::string>& facts) {
  if (ranks.takes_cpu_tensors()) device = at::kCPU;
  TORCH_CHECK_VALUE(!device.is_cpu() || ranks.takes_cpu_tensors(), "the weights are on the CPU",
                    kNeedsCpuBackend);
  const c10::DeviceGuard guard(device);
  std::string text;
  for (const std::string& fact : facts) text.append(fact).push_back('\0');
  const at::Tensor hashes = gather_number(ranks, device, std::hash<std::string>()(text));
  if (hashes.eq(hashes[0]).all().item<bool>()) return;

  const at::Tensor texts = gather_text(ranks, device, text);
  const auto* rows = static_cast<const char*>(texts.const_data_ptr());
  for (int64_t start = 0; start < texts.size(1);) {
    const std::string_view first(rows + start);
    for (int rank = 1; rank < ranks.size(); ++rank) {
      const std::string_view other(rows + (rank * texts.size(1)) + start);
      TORCH_CHECK_VALUE(other == first, "the ranks disagree: rank 0 has ",
                        first.empty() ? "nothing more" : first, ", but rank ", rank, " has ",
                        other.empty() ? "nothing more" : other);
    }
    start += std::ssize(first) + 1;
  }
}

}  // namespace rankone::engine::distributed
