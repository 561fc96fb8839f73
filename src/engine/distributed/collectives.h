#pragma once

#include <ATen/core/Tensor.h>
#include <rankone/step_counts.h>

#include <functional>
#include <memory>
#include <string>
#include <unordered_set>
#include <vector>

namespace c10d {
class Backend;
class ProcessGroup;
}  // namespace c10d

namespace rankone::engine::distributed {

/// What the step needs of a c10d process group, whose headers are slow to compile.
class Collectives {
 public:
  /// Returns once a collective's result may be used on the current stream.
  using Wait = std::function<void()>;

  virtual ~Collectives() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual bool takes_cpu_tensors() const = 0;

  /// Every rank's vector, as the rows of a matrix.
  virtual at::Tensor all_gather(at::Tensor values) = 0;

  /// Sends `sent_sizes[r]` elements of a vector to each rank r, in order, and receives likewise.
  virtual Wait all_to_all(at::Tensor sent, std::vector<int64_t> sent_sizes, at::Tensor received,
                          std::vector<int64_t> received_sizes) = 0;

  StepCounts counts;  ///< Since the last step began.
  /// If set, a group of the same ranks that carries the CPU tensors which this one cannot.
  std::shared_ptr<Collectives> on_host;
  std::unordered_set<int64_t> compared;  ///< The weights whose copies were found equal, by index.
  /// Whether open_connections has run that collective.
  bool is_open_to_gather = false;
  bool is_open_to_exchange = false;
};

/// Follows the name of what is on the CPU.
inline constexpr const char* kNeedsCpuBackend =
    ", but the process group has no backend for CPU tensors. Move the model to its device first, "
    "or make the group with backend=\"cpu:gloo,cuda:nccl\".";

// These throw if torch was built without distributed support.
std::shared_ptr<Collectives> collectives_of(const c10::intrusive_ptr<c10d::ProcessGroup>& group);
std::shared_ptr<Collectives> collectives_of(const c10::intrusive_ptr<c10d::Backend>& group);
/// For a group that Python made, and that stays Python's to destroy.
std::shared_ptr<Collectives> collectives_named(const std::string& group_name);

}  // namespace rankone::engine::distributed
