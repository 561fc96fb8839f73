#include "engine/distributed/exchange.h"

#include <ATen/ops/_foreach_copy.h>
#include <c10/core/DeviceGuard.h>

#include <deque>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "engine/paths.h"

namespace rankone::engine::distributed {
namespace {

using kernels::Pass;

/// One side of an all-to-all: a stretch for each rank, which is filled or read from its start.
class Mailbox {
 public:
  explicit Mailbox(int ranks) : sizes_(ranks), next_(ranks) {}

  void reserve(int rank, int64_t elements) { sizes_[rank] += elements; }
  int64_t elements() const { return std::reduce(sizes_.begin(), sizes_.end()); }

  void open(at::Tensor buffer) {
    buffer_ = std::move(buffer);
    std::exclusive_scan(sizes_.begin(), sizes_.end(), next_.begin(), int64_t{0});
  }

  at::Tensor next(const Fragment& fragment) {
    const int64_t first = next_[fragment.rank];
    next_[fragment.rank] += fragment.elements();
    return buffer_.narrow(0, first, fragment.elements())
        .view({fragment.rows.count, fragment.columns.count});
  }

  const at::Tensor& buffer() const { return buffer_; }

  Collectives::Wait send_to(const Mailbox& inbox, Collectives& ranks) const {
    return ranks.all_to_all(buffer_, sizes_, inbox.buffer_, inbox.sizes_);
  }

 private:
  std::vector<int64_t> sizes_;
  std::vector<int64_t> next_;
  at::Tensor buffer_;
};

at::Tensor rectangle(const at::Tensor& whole, const Fragment& fragment) {
  return whole.narrow(0, fragment.rows.first, fragment.rows.count)
      .narrow(1, fragment.columns.first, fragment.columns.count);
}

/// Of a fragment's copies, the owner is sent the one in its own replica, which is the nearest.
bool is_source(const Fragment& fragment, const Matrix& matrix) {
  return fragment.copy == matrix.fragment_of(matrix.owner)->copy;
}

/// Runs a pass on the local pieces, whose packed values lie in `packed` one after another.
void run_pass_over(const Matrices& matrices, Pass pass, const at::Tensor& packed) {
  int64_t first = 0;
  for (const Job& batch : local_batches(matrices)) {
    const Piece& piece = batch.pieces.front();
    const int64_t count = std::ssize(batch.pieces) * piece.elements();
    run_pass(batch, pass, packed.narrow(0, first, count).view({-1, piece.rows, piece.columns}));
    first += count;
  }
}

/// One bucket's three stages. Each leaves a collective under way for the next to wait for.
class BucketStep {
 public:
  explicit BucketStep(const Bucket& bucket)
      : bucket_(bucket),
        ranks_(bucket.matrices.front()->ranks()),
        options_(bucket.matrices.front()->slot().momentum.options()) {}

  void send_look_aheads() {
    const c10::DeviceGuard guard(options_.device());
    const int self = ranks_.rank();
    Mailbox outbox(ranks_.size());
    Matrices sent;
    Matrices kept;
    for (Matrix* matrix : held()) {
      const Fragment& mine = *matrix->fragment_of(self);
      const bool is_sent = is_source(mine, *matrix);
      (is_sent ? sent : kept).push_back(matrix);
      if (is_sent) outbox.reserve(matrix->owner, mine.elements());
    }
    for (const Matrix* matrix : owned()) {
      for (const Fragment& fragment : matrix->fragments) {
        if (is_source(fragment, *matrix)) inbox_.reserve(fragment.rank, fragment.elements());
      }
    }
    outbox.open(at::empty({outbox.elements()}, options_));
    run_pass_over(sent, Pass::LookAhead, outbox.buffer());
    // Where every owner holds its matrices whole, it has only written to itself.
    if (std::ranges::any_of(bucket_.matrices, &Matrix::is_cut)) {
      inbox_.open(at::empty({inbox_.elements()}, options_));
      start(outbox);
    } else {
      inbox_.open(outbox.buffer());
    }
    // Every copy keeps its momentum.
    for (const Job& batch : local_batches(kept)) {
      const Piece& piece = batch.pieces.front();
      run_pass(batch, Pass::LookAhead,
               at::empty({std::ssize(batch.pieces), piece.rows, piece.columns}, options_));
    }
  }

  void send_directions() {
    const c10::DeviceGuard guard(options_.device());
    const Matrices mine = owned();
    Mailbox outbox(ranks_.size());
    for (const Matrix* matrix : mine) {
      for (const Fragment& fragment : matrix->fragments) {
        outbox.reserve(fragment.rank, fragment.elements());
      }
    }
    const at::TensorOptions wire = options_.dtype(bucket_.direction_dtype);
    outbox.open(at::empty({outbox.elements()}, wire));
    finish();
    Tasks tasks;
    for (const Matrix* matrix : mine) {
      Task& task = tasks[matrix];
      task.look_ahead = assemble(*matrix);
      for (const Fragment& fragment : matrix->fragments) {
        task.targets.push_back(outbox.next(fragment));
      }
    }
    inbox_ = Mailbox(ranks_.size());
    for (const Matrices& alike : partition(mine, job_key)) direct(alike, tasks);
    tasks.clear();

    for (const Matrix* matrix : held()) {
      inbox_.reserve(matrix->owner, matrix->local.value().elements());
    }
    inbox_.open(at::empty({inbox_.elements()}, wire));
    start(outbox);
  }

  void apply_directions() {
    const c10::DeviceGuard guard(options_.device());
    finish();
    run_pass_over(held(), Pass::Apply, inbox_.buffer());
  }

 private:
  /// An owned matrix's whole look-ahead, and where each fragment of its direction goes.
  struct Task {
    at::Tensor look_ahead;
    std::vector<at::Tensor> targets;
  };
  using Tasks = std::unordered_map<const Matrix*, Task>;

  Matrices held() const {
    return select(bucket_.matrices, [](const Matrix& matrix) { return matrix.local.has_value(); });
  }

  Matrices owned() const {
    return select(bucket_.matrices,
                  [&](const Matrix& matrix) { return matrix.owner == ranks_.rank(); });
  }

  void start(const Mailbox& outbox) {
    in_flight_ = outbox.buffer();
    wait_ = outbox.send_to(inbox_, ranks_);
  }

  void finish() {
    if (wait_) std::exchange(wait_, nullptr)();
    in_flight_.reset();
  }

  at::Tensor assemble(const Matrix& matrix) {
    if (!matrix.is_cut()) return inbox_.next(*matrix.fragment_of(matrix.owner));
    const at::Tensor whole = at::empty({matrix.whole.rows, matrix.whole.columns}, options_);
    std::vector<at::Tensor> targets;
    std::vector<at::Tensor> received;
    for (const Fragment& fragment : matrix.fragments) {
      if (!is_source(fragment, matrix)) continue;
      targets.push_back(rectangle(whole, fragment));
      received.push_back(inbox_.next(fragment));
    }
    at::_foreach_copy_(targets, received);
    return whole;
  }

  /// A look-ahead is the gradient of a step with no momentum, so the ordinary step finds its
  /// direction, exactly as it would in one process.
  static void direct(const Matrices& matrices, const Tasks& tasks) {
    const Job& original = *matrices.front()->job;
    const Group group{.transposed = original.group.transposed,
                      .fused = original.group.fused,
                      .backend = original.group.backend};
    const Rule rule{.potential = original.rule.potential};
    Job job{group, rule, {}, {}, {.found_inf = original.loss_scale.found_inf}};
    std::vector<Weight> slots(matrices.size());
    for (size_t i = 0; i < matrices.size(); ++i) {
      const Piece& whole = matrices[i]->whole;
      const at::Tensor& values = tasks.at(matrices[i]).look_ahead;
      slots[i] = {
          whole.slot->name, whole.slot->index, values, values, {}, whole.slot->step, values};
      job.pieces.push_back(
          {&slots[i], 0, whole.rows, whole.columns, whole.columns, whole.block, 1});
    }
    job.take_directions = [&](std::span<const Piece> batch, const at::Tensor& directions) {
      for (int64_t i = 0; i < std::ssize(batch); ++i) {
        const Matrix* matrix = matrices[batch[i].slot - slots.data()];
        const at::Tensor direction = directions[i];
        std::vector<at::Tensor> rectangles;
        rectangles.reserve(matrix->fragments.size());
        for (const Fragment& fragment : matrix->fragments) {
          rectangles.push_back(rectangle(direction, fragment));
        }
        at::_foreach_copy_(tasks.at(matrix).targets, rectangles);
      }
    };
    run_job(std::move(job));
  }

  const Bucket& bucket_;
  Collectives& ranks_;
  at::TensorOptions options_;
  Mailbox inbox_{ranks_.size()};
  at::Tensor in_flight_;
  Collectives::Wait wait_;
};

}  // namespace

void exchange(const std::vector<Bucket>& buckets, c10::function_ref<void()> other_work) {
  // The oldest has directions on their way back, and the newest look-aheads on their way out.
  std::deque<BucketStep> under_way;
  under_way.emplace_back(buckets.front()).send_look_aheads();
  other_work();
  for (size_t position = 0; position < buckets.size(); ++position) {
    BucketStep& current = under_way.back();
    if (position + 1 < buckets.size()) {
      under_way.emplace_back(buckets[position + 1]).send_look_aheads();
    }
    current.send_directions();
    if (position > 0) {
      under_way.front().apply_directions();
      under_way.pop_front();
    }
  }
  under_way.front().apply_directions();
}

}  // namespace rankone::engine::distributed
