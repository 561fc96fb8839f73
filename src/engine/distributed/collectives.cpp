#include "engine/distributed/collectives.h"

#ifdef RANKONE_DISTRIBUTED

#include <algorithm>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace rankone::engine::distributed {
namespace {

bool has_cpu_backend(const c10d::ProcessGroup& group) {
  return std::ranges::any_of(group.getDeviceTypes(), &c10::Device::is_cpu);
}

bool has_cpu_backend(const c10d::Backend& group) {
  return group.getBackendName() == "gloo" || group.getBackendName() == "mpi";
}

/// `Source` returns a pointer to a ProcessGroup or to a Backend, whose methods have the same names.
/// Newer versions of torch have renamed both collectives.
template <class Source>
class GroupCollectives final : public Collectives {
 public:
  explicit GroupCollectives(Source source)
      : group_(std::move(source)), rank_(group_()->getRank()), size_(group_()->getSize()) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  bool takes_cpu_tensors() const override { return on_host || has_cpu_backend(*group_()); }

  at::Tensor all_gather(at::Tensor values) override {
    count(values.numel() * (size_ - 1), values);
    if (on_host && values.is_cpu()) return on_host->all_gather(values);
    at::Tensor all = at::empty({size_ * values.numel()}, values.options());
    const auto group = group_();
    if constexpr (requires { group->all_gather_single(all, values); }) {
      group->all_gather_single(all, values)->wait();
    } else {
      group->_allgather_base(all, values)->wait();
    }
    return all.view({size_, values.numel()});
  }

  Wait all_to_all(at::Tensor sent, std::vector<int64_t> sent_sizes, at::Tensor received,
                  std::vector<int64_t> received_sizes) override {
    count(sent.numel() - sent_sizes[rank_], sent);
    if (on_host && sent.is_cpu()) {
      return on_host->all_to_all(sent, sent_sizes, received, received_sizes);
    }
    const auto group = group_();
    c10::intrusive_ptr<c10d::Work> work;
    if constexpr (requires { group->all_to_all_single(sent, sent, sent_sizes, sent_sizes); }) {
      work = group->all_to_all_single(received, sent, received_sizes, sent_sizes);
    } else {
      work = group->alltoall_base(received, sent, received_sizes, sent_sizes);
    }
    return [work] { work->wait(); };
  }

 private:
  void count(int64_t elements, const at::Tensor& like) {
    counts.bytes_sent += elements * like.element_size();
    ++counts.collectives;
  }

  Source group_;
  int rank_;
  int size_;
};

template <class Source>
std::shared_ptr<Collectives> collectives_from(Source source) {
  TORCH_CHECK_VALUE(source(), "process_group must be a process group, but is null");
  return std::make_shared<GroupCollectives<Source>>(std::move(source));
}

}  // namespace

std::shared_ptr<Collectives> collectives_of(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  return collectives_from([group] { return group; });
}

std::shared_ptr<Collectives> collectives_of(const c10::intrusive_ptr<c10d::Backend>& group) {
  return collectives_from([group] { return group; });
}

std::shared_ptr<Collectives> collectives_named(const std::string& group_name) {
  return collectives_from([group_name] { return c10d::resolve_process_group(group_name); });
}

}  // namespace rankone::engine::distributed

#else

namespace rankone::engine::distributed {

std::shared_ptr<Collectives> collectives_named(const std::string& /*group_name*/) {
  TORCH_CHECK(false, "a process group needs a torch with distributed support, but rankone was ",
              "built against one without");
}

std::shared_ptr<Collectives> collectives_of(
    const c10::intrusive_ptr<c10d::ProcessGroup>& /*group*/) {
  return collectives_named("");
}

std::shared_ptr<Collectives> collectives_of(const c10::intrusive_ptr<c10d::Backend>& /*group*/) {
  return collectives_named("");
}

}  // namespace rankone::engine::distributed

#endif
